//! A worker's settings: one field for each section of the TOML file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub worker: Worker,
    pub images: crate::images::Config,
    pub pool: crate::pool::Config,
    pub docker: crate::runtime::DockerConfig,
    pub microvm: crate::runtime::MicrovmConfig,
    pub gvisor: crate::runtime::GvisorConfig,
    pub snapshots: crate::snapshot::Config,
    pub network: crate::egress::Config,
    /// Host folders that tasks may mount read-only, by name.
    pub mounts: BTreeMap<String, PathBuf>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Worker {
    /// Recorded with each episode. Defaults to the host's name.
    pub name: String,
    /// Holds images, snapshots and slots. All workers of one user may share it.
    pub state_dir: PathBuf,
    /// Episodes at once, graded ones included.
    pub max_episodes: u32,
    /// One-shot gradings at once. They are bound by CPU, so the default follows the cores.
    pub max_grades: u32,
    /// How long episodes are kept while the farm cannot be reached.
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
    /// Forks Python checks from an interpreter that has already started.
    pub warm_interpreter: bool,
    /// The runtimes on offer; the first that works is the default. Empty for all.
    pub runtimes: Vec<String>,
}

impl Default for Worker {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let host = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
        Self {
            name: host.unwrap_or_else(|| "worker".into()),
            state_dir: default_state_dir(),
            max_episodes: 256 * cores,
            max_grades: 3 * cores,
            grace: Duration::from_secs(60),
            warm_interpreter: true,
            runtimes: Vec::new(),
        }
    }
}

fn default_state_dir() -> PathBuf {
    let uid = Uid::effective();
    if uid.is_root() {
        return "/var/lib/rollfarm".into();
    }
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let home = || variable("HOME").or_else(|| Some(User::from_uid(uid).ok()??.dir));
    variable("XDG_STATE_HOME")
        .or_else(|| Some(home()?.join(".local/state")))
        .map_or_else(|| format!("/var/tmp/rollfarm-{uid}").into(), |dir| dir.join("rollfarm"))
}
