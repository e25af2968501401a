//! What the keys of a `task.toml` mean here, and which of them are refused.

use rollfarm_proto::v1::network::Mode;
use rollfarm_proto::v1::{Limits, Network};

use super::config::{Artifact, Config, Env, Environment, EnvironmentMode, NetworkMode, User};

const MIB: u64 = 1 << 20;
/// Harbor hands this folder to a separate verifier, whatever `artifacts` says.
pub const ARTIFACTS_FOLDER: &str = "/logs/artifacts";

impl Config {
    pub fn refuse_unsupported(&self) -> Result<(), String> {
        let mut versions = self.schema_version.iter().chain(&self.version);
        if let Some(version) = versions.find(|version| version.split('.').next() != Some("1")) {
            return Err(format!("`schema_version` {version:?} is not supported, only 1.x"));
        }
        if !self.steps.is_empty() {
            return Err("`steps`: multi-step tasks are not supported".into());
        }
        if !self.verifier.collect.is_empty() {
            return Err(
                "`verifier.collect`: commands that collect artifacts are not supported".into()
            );
        }
        if self.verifier.environment.is_some() && !self.separate() {
            return Err("`verifier.environment` needs `environment_mode = \"separate\"`".into());
        }
        for (table, environment) in self.environments() {
            let (key, what) = match environment {
                Environment { gpus: 1.., .. } => ("gpus", "GPUs"),
                Environment { tpu: Some(_), .. } => ("tpu", "TPUs"),
                Environment { healthcheck: Some(_), .. } => (
                    "healthcheck",
                    "health checks, and the ENTRYPOINT services that they wait for,",
                ),
                Environment { mcp_servers, .. } if !mcp_servers.is_empty() => {
                    ("mcp_servers", "MCP servers")
                }
                Environment { os: Some(os), .. } if !os.eq_ignore_ascii_case("linux") => {
                    ("os", "Windows and other systems than Linux")
                }
                _ => continue,
            };
            return Err(format!("`{table}.{key}`: {what} are not supported"));
        }
        Ok(())
    }

    pub fn separate(&self) -> bool {
        match self.verifier.environment_mode {
            Some(mode) => mode == EnvironmentMode::Separate,
            None => self.verifier.environment.is_some(),
        }
    }

    fn environments(&self) -> impl Iterator<Item = (&str, &Environment)> {
        let second =
            self.verifier.environment.as_ref().map(|table| ("verifier.environment", table));
        [("environment", &self.environment)].into_iter().chain(second)
    }

    /// Both sandboxes of a task have the same limits, so they get the larger of each.
    pub fn limits(&self) -> Result<Limits, String> {
        let (mut memories, mut disks, mut cpus) = (Vec::new(), Vec::new(), Vec::new());
        for (table, environment) in self.environments() {
            let memory =
                size(table, "memory", environment.memory_mb, environment.memory.as_deref())?;
            let disk =
                size(table, "storage", environment.storage_mb, environment.storage.as_deref())?;
            if environment.cpus < 0.0 {
                return Err(format!("`{table}.cpus` is negative"));
            }
            memories.push(memory);
            disks.push(disk);
            cpus.push(environment.cpus);
        }
        let usual = crate::config::Limits::default();
        Ok(Limits {
            memory_bytes: largest(&memories, usual.memory.as_u64()),
            disk_bytes: largest(&disks, usual.disk.as_u64()),
            cpus: largest(&cpus, usual.cpus),
            time_seconds: self.agent.timeout_sec,
            pids: self.metadata.rollfarm.pids,
            steps: self.metadata.rollfarm.steps,
            ..Limits::default()
        })
    }

    /// The policy's network, and the verifier's.
    pub fn networks(&self) -> Result<(Network, Network), String> {
        let baselines = self.environments().map(|(table, environment)| {
            let legacy = match environment.allow_internet {
                Some(false) => NetworkMode::NoNetwork,
                _ => NetworkMode::Public,
            };
            network(table, environment.network_mode.unwrap_or(legacy), &environment.allowed_hosts)
        });
        let baselines = baselines.collect::<Result<Vec<_>, _>>()?;
        let phase = |table, mode, hosts: &Option<_>, baseline: Option<&Network>| match (mode, hosts)
        {
            (None, None) => Ok(baseline.cloned().unwrap_or_default()),
            _ => network(table, mode.unwrap_or(NetworkMode::Public), hosts),
        };
        let (agent, verifier) = (&self.agent, &self.verifier);
        Ok((
            phase("agent", agent.network_mode, &agent.allowed_hosts, baselines.first())?,
            phase("verifier", verifier.network_mode, &verifier.allowed_hosts, baselines.last())?,
        ))
    }

    /// What goes to a separate verifier. With a shared one, Harbor only keeps artifacts as logs.
    pub fn artifacts(&self) -> Result<Vec<String>, String> {
        if !self.separate() {
            return Ok(Vec::new());
        }
        let source = |artifact: &Artifact| match artifact {
            Artifact::Path(path) => Ok(path.clone()),
            Artifact::Table(table) if table.service.as_ref().is_some_and(|name| name != "main") => {
                Err("`artifacts.service`: Docker Compose services are not supported".to_owned())
            }
            Artifact::Table(table) if !table.exclude.is_empty() => {
                Err("`artifacts.exclude` is not supported; list the paths to keep".to_owned())
            }
            Artifact::Table(table) => Ok(table.source.clone()),
        };
        self.artifacts.iter().map(source).chain([Ok(ARTIFACTS_FOLDER.into())]).collect()
    }
}

/// Zero is a limit that is not set. If none is, the farm decides. Beside one that is, it counts as
/// `usual`, since a task is read without knowing its farm.
fn largest<T: Copy + Default + PartialOrd>(asked: &[T], usual: T) -> T {
    let unset = T::default();
    let larger = |a, b| if b > a { b } else { a };
    let most = asked.iter().copied().fold(unset, larger);
    if most != unset && asked.contains(&unset) { larger(most, usual) } else { most }
}

fn network(table: &str, mode: NetworkMode, hosts: &Option<Vec<String>>) -> Result<Network, String> {
    let allowed_hosts: Vec<String> =
        hosts.iter().flatten().map(|host| host.trim().into()).collect();
    if let Some(range) = allowed_hosts.iter().find(|host| host.contains('/')) {
        return Err(format!(
            "`{table}.allowed_hosts`: {range:?}: address ranges and URLs are not supported; list hosts"
        ));
    }
    let mode = match mode {
        NetworkMode::Allowlist => Mode::AllowList,
        _ if !allowed_hosts.is_empty() => {
            return Err(format!("`{table}.allowed_hosts` needs `network_mode = \"allowlist\"`"));
        }
        NetworkMode::NoNetwork => Mode::Unspecified,
        NetworkMode::Public => Mode::Public,
    };
    Ok(Network { mode: mode.into(), allowed_hosts })
}

/// Bytes, from `KEY_mb = 2048` or the older `KEY = "2G"`.
fn size(table: &str, key: &str, mebibytes: u32, legacy: Option<&str>) -> Result<u64, String> {
    let bytes = u64::from(mebibytes) * MIB;
    let Some(text) = legacy else { return Ok(bytes) };
    let upper = text.trim().to_ascii_uppercase();
    let parsed = [('G', 1024.0), ('M', 1.0), ('K', 1.0 / 1024.0)]
        .iter()
        .find_map(|&(unit, scale)| Some(upper.strip_suffix(unit)?.parse::<f64>().ok()? * scale))
        .filter(|mebibytes| (1.0..=u32::MAX.into()).contains(mebibytes))
        .map(|mebibytes| mebibytes as u64 * MIB)
        .ok_or_else(|| {
            format!("`{table}.{key}` is {text:?}; write a size such as \"2G\" or \"512M\"")
        })?;
    if bytes != 0 && bytes != parsed {
        return Err(format!("`{table}.{key}` and `{key}_mb` disagree; drop the first"));
    }
    Ok(parsed)
}

pub fn user(user: Option<&User>) -> String {
    match user {
        Some(User::Name(name)) => name.clone(),
        Some(User::Id(id)) => id.to_string(),
        None => String::new(),
    }
}

/// A value that is `${NAME}` or `${NAME:-default}` comes from this process's environment.
pub fn variables(table: &str, env: &Env) -> Result<Env, String> {
    let resolve = |(key, value): (&String, &String)| {
        let template = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
        let (name, default) = match template.map(|text| (text, text.split_once(":-"))) {
            Some((_, Some((name, default)))) => (name, Some(default)),
            Some((name, None)) => (name, None),
            None => ("", None),
        };
        if name.is_empty() || name.contains([':', '}']) {
            return Ok((key.clone(), value.clone()));
        }
        let resolved = std::env::var(name).ok().or(default.map(String::from));
        let unset = || format!("`{table}.env.{key}` needs the variable {name}, which is not set");
        Ok((key.clone(), resolved.ok_or_else(unset)?))
    };
    env.iter().map(resolve).collect()
}
