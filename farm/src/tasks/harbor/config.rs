//! Harbor's `task.toml`, as of its schema 1.4. A key that is not listed here is refused.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};

pub type Env = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub schema_version: Option<String>,
    pub version: Option<String>,
    pub task: Option<Package>,
    pub metadata: Metadata,
    pub agent: Agent,
    pub verifier: Verifier,
    pub environment: Environment,
    pub solution: Solution,
    pub artifacts: Vec<Artifact>,
    pub steps: Vec<IgnoredAny>,
    source: IgnoredAny,
    multi_step_reward_strategy: IgnoredAny,
}

/// The rest of `[task]` only describes it.
#[derive(Deserialize)]
pub struct Package {
    pub name: String,
}

/// Harbor lets `[metadata]` hold anything, so a task with our settings still runs there.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub rollfarm: Extensions,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Extensions {
    pub setup: String,
    pub keep_services: bool,
    pub policy_user: String,
    pub on_failure: Option<OnFailure>,
    pub pids: u32,
    pub steps: u32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a reward, or \"mask\"")]
pub enum OnFailure {
    Reward(f64),
    Mask(Mask),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mask {
    Mask,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    #[serde(deserialize_with = "number")]
    pub timeout_sec: f64,
    pub user: Option<User>,
    pub network_mode: Option<NetworkMode>,
    pub allowed_hosts: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Verifier {
    #[serde(deserialize_with = "number")]
    pub timeout_sec: f64,
    pub user: Option<User>,
    pub network_mode: Option<NetworkMode>,
    pub allowed_hosts: Option<Vec<String>>,
    pub env: Env,
    pub environment_mode: Option<EnvironmentMode>,
    pub environment: Option<Environment>,
    pub collect: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Environment {
    pub docker_image: String,
    #[serde(deserialize_with = "number")]
    pub build_timeout_sec: f64,
    pub workdir: String,
    pub env: Env,
    #[serde(deserialize_with = "number")]
    pub cpus: f64,
    #[serde(deserialize_with = "number")]
    pub memory_mb: u32,
    #[serde(deserialize_with = "number")]
    pub storage_mb: u32,
    pub network_mode: Option<NetworkMode>,
    pub allowed_hosts: Option<Vec<String>>,
    pub os: Option<String>,
    #[serde(deserialize_with = "number")]
    pub gpus: u32,
    pub tpu: Option<IgnoredAny>,
    pub mcp_servers: Vec<IgnoredAny>,
    pub healthcheck: Option<IgnoredAny>,
    // Older spellings.
    pub memory: Option<String>,
    pub storage: Option<String>,
    pub allow_internet: Option<bool>,
    // The first means nothing without `gpus`, and only an agent reads the second.
    gpu_types: IgnoredAny,
    skills_dir: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Solution {
    pub env: Env,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a user's name or id")]
pub enum User {
    Name(String),
    Id(u32),
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkMode {
    NoNetwork,
    Public,
    Allowlist,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EnvironmentMode {
    Shared,
    Separate,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a path, or `source` with `destination`, `exclude` or `service`"
)]
pub enum Artifact {
    Path(String),
    Table(ArtifactTable),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArtifactTable {
    pub source: String,
    #[serde(default)]
    pub exclude: Vec<String>,
    pub service: Option<String>,
    /// Where Harbor keeps its own copy. The verifier finds the artifact at `source`.
    #[serde(default, rename = "destination")]
    _destination: IgnoredAny,
}

/// Harbor also takes `"900"` for 900, and `2048.0` for 2048.
fn number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<T, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        _ => String::new(),
    };
    let expected = if "0.5".parse::<T>().is_ok() { "a number" } else { "a whole number from 0" };
    text.trim().parse().map_err(|_| D::Error::custom(format!("expected {expected}")))
}
