//! Gets an ordinary user a cgroup to divide, from that user's own systemd.

use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs `program` alone in a scope, with no environment. The scope goes when its processes have.
pub fn command(program: &str) -> Command {
    let mut command = Command::new("systemd-run");
    command.args(["--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes"]);
    // The default is meant for one program, and all of a slot's sandboxes would share it.
    command.arg("--property=TasksMax=infinity");
    command.args(["--", "/usr/bin/env", "-i", program]);
    command
}

/// Whether such a scope can be had, and can limit memory and pids.
pub async fn is_available() -> bool {
    let mut probe = command("/bin/cat");
    probe.arg("/proc/self/cgroup").stdin(Stdio::null()).kill_on_drop(true);
    let Ok(Ok(output)) = tokio::time::timeout(PROBE_TIMEOUT, probe.output()).await else {
        return false;
    };
    let cgroups = String::from_utf8_lossy(&output.stdout);
    // The scope is gone by now. It had what systemd gave to the user's service above it.
    let service =
        cgroups.lines().find_map(|line| line.strip_prefix("0::")?.split_once(".service/"));
    let Some((service, _)) = service else { return false };
    let offered = format!("/sys/fs/cgroup{service}.service/cgroup.controllers");
    let offered = std::fs::read_to_string(offered).unwrap_or_default();
    ["memory", "pids"].iter().all(|name| offered.split_whitespace().any(|other| other == *name))
}
