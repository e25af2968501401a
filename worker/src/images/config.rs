//! The `[images]` section of the settings.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Above this size, the least recently used images that can be fetched again are evicted.
    pub max_size: ByteSize,
    /// A layer that unpacks to more than this is refused.
    pub max_layer_size: ByteSize,
    /// Takes an image that neither the store nor Docker has from its registry.
    pub pull: bool,
    /// Registries, as `host` or `host:port`, that speak plain HTTP. Those on loopback need no entry.
    pub insecure_registries: Vec<String>,
    /// Lets tasks bring a Dockerfile. Its commands run in Docker's containers, not in a sandbox.
    pub build: bool,
    /// The Docker network of a build's commands, such as `none` or `host`.
    pub build_network: String,
    /// The longest that a build may take. A task may ask for less.
    #[serde(with = "humantime_serde")]
    pub build_timeout: Duration,
    /// The interpreter whose environment the image `host-python` shows.
    pub python: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_size: ByteSize::gib(50),
            max_layer_size: ByteSize::gib(32),
            pull: true,
            insecure_registries: Vec::new(),
            build: true,
            build_network: "default".into(),
            build_timeout: Duration::from_secs(3600),
            python: None,
        }
    }
}
