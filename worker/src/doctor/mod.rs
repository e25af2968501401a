//! Tries each runtime by running a sandbox on it, and reports what came of that.

mod checks;
mod wasi_checks;

use serde::Serialize;

pub use self::checks::Check;
use crate::config::Config;
use crate::fault::Fault;
use crate::images::Store;
use crate::pool::{Pool, Proof};

#[derive(Debug, Serialize)]
pub struct Report {
    /// The runtime that a worker with this config would choose, of those that were tried.
    pub default: Option<&'static str>,
    pub runtimes: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub works: bool,
    pub isolation: Option<Isolation>,
    /// What failed, and how to fix it.
    pub error: Option<String>,
    /// Empty unless they were asked for. A runtime that fails one does not work.
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
pub struct Isolation {
    /// A sandbox has users other than the one that it starts as.
    pub many_users: bool,
    /// Their ids are not the host's own.
    pub shifted_ids: bool,
    /// `None` if limits are held by polling, or by the WebAssembly engine.
    pub cgroup_version: Option<u32>,
    /// A sandbox runs WASI programs, so it has neither users nor cgroups.
    #[serde(skip)]
    pub wasi: bool,
    pub emulated: bool,
    pub notes: Vec<String>,
}

impl Isolation {
    fn new(Proof { abilities, emulated, notes }: Proof, wasi: bool) -> Self {
        Self {
            many_users: abilities.many_users,
            shifted_ids: abilities.shifted_ids,
            cgroup_version: Some(abilities.cgroup_version).filter(|version| *version != 0),
            wasi,
            emulated,
            notes,
        }
    }
}

/// Tries the runtimes that `config` offers, and if `thorough`, runs the checks on those that start.
pub async fn examine(config: &Config, thorough: bool) -> anyhow::Result<Report> {
    let store = Store::open(&config.worker.state_dir.join("images"), &config.images)?;
    let pool = Pool::open(config, store.clone()).await?;
    let mut report = Report { default: None, runtimes: Vec::new() };
    for (name, may_be_default) in pool.candidates() {
        let trial = async {
            let isolation = Isolation::new(pool.prove(name).await?, pool.runs_wasi(name).await?);
            let checks = match thorough {
                true if isolation.wasi => wasi_checks::run(&pool, &store, name).await,
                true => checks::run(&pool, &store, name, &config.worker.state_dir).await?,
                false => Vec::new(),
            };
            Ok::<_, Fault>((isolation, checks))
        };
        let (isolation, error, checks) = match trial.await {
            Ok((isolation, checks)) => (Some(isolation), None, checks),
            Err(fault) => (None, Some(fault.to_string()), Vec::new()),
        };
        let works = error.is_none() && checks.iter().all(|check| check.error.is_none());
        report.default = report.default.or((works && may_be_default).then_some(name));
        report.runtimes.push(Finding { name, works, isolation, error, checks });
    }
    pool.shutdown().await;
    Ok(report)
}
