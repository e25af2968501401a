//! On cgroup v1 a frozen process cannot be killed. So a slot whose guest dies while a sandbox is
//! paused never exits, and Docker, which did not freeze it, cannot remove it.

use std::fs;
use std::path::Path;

const FREEZER: &str = "/sys/fs/cgroup/freezer";

/// Thaws the cgroups below those of the containers with these full ids. Only root can.
pub async fn thaw(ids: Vec<String>) {
    if !ids.is_empty() {
        let _ = tokio::task::spawn_blocking(move || walk(Path::new(FREEZER), &ids, false)).await;
    }
}

/// Where a container's cgroup is depends on Docker's driver, but its name holds the id.
fn walk(dir: &Path, ids: &[String], inside: bool) {
    if inside {
        let _ = fs::write(dir.join("freezer.state"), "THAWED");
    }
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        let name = entry.file_name();
        let named = || ids.iter().any(|id| name.to_string_lossy().contains(id));
        walk(&entry.path(), ids, inside || named());
    }
}
