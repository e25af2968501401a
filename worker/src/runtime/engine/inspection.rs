//! Compares a container with its plan. Docker drops a setting that it cannot apply with no more
//! than a warning, and a proxy or plugin in front of it may add others.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::PathBuf;

use bollard::models::{ContainerInspectResponse, HostConfig};

use super::Plan;

/// One of each of Docker's default lists, whose other entries differ between versions.
const MASKED: &str = "/proc/kcore";
const READ_ONLY: &str = "/proc/sys";

/// Every way in which the container is not what was asked for.
pub fn faults(plan: &Plan, found: &ContainerInspectResponse) -> Vec<String> {
    let mut faults = Faults::default();
    let (asked, host) = (&plan.host, &found.host_config.clone().unwrap_or_default());
    let config = found.config.clone().unwrap_or_default();

    faults.if_asked("the user", &plan.body.user, &config.user);
    faults.if_asked("the entry point", &plan.body.entrypoint, &config.entrypoint);
    faults.if_asked("ending with its stdin", &plan.body.stdin_once, &config.stdin_once);
    faults.if_asked("privileged", &asked.privileged, &host.privileged);
    faults.if_asked("the read-only root", &asked.readonly_rootfs, &host.readonly_rootfs);
    faults.if_asked("the network mode", &asked.network_mode, &host.network_mode);
    faults.if_asked("the IPC namespace", &asked.ipc_mode, &host.ipc_mode);
    faults.if_asked("the cgroup namespace", &asked.cgroupns_mode, &host.cgroupns_mode);
    faults.if_asked("the cgroup parent", &asked.cgroup_parent, &host.cgroup_parent);
    faults.if_asked("the OCI runtime", &asked.runtime, &host.runtime);
    faults.if_asked("the memory limit", &asked.memory, &host.memory);
    faults.if_asked("the swap limit", &asked.memory_swap, &host.memory_swap);
    faults.if_asked("the pids limit", &asked.pids_limit, &host.pids_limit);
    faults.if_asked("the CPU limit", &asked.nano_cpus, &host.nano_cpus);
    faults.if_asked("the tmpfs mounts", &asked.tmpfs, &host.tmpfs);
    let log_driver = |host: &HostConfig| host.log_config.clone().and_then(|log| log.typ);
    faults.if_asked("the log driver", &log_driver(asked), &log_driver(host));

    faults.same("the added capabilities", names(&asked.cap_add), names(&host.cap_add));
    faults.same("the dropped capabilities", names(&asked.cap_drop), names(&host.cap_drop));
    faults.same("the security options", options(asked), options(host));
    faults.same("the pid namespace", "", host.pid_mode.as_deref().unwrap_or_default());
    faults.same("the UTS namespace", "", host.uts_mode.as_deref().unwrap_or_default());
    faults.same("the number of devices", 0, host.devices.as_ref().map_or(0, Vec::len));
    let lists = |paths: &Option<Vec<String>>, path| paths.iter().flatten().any(|p| p == path);
    faults.same("the masking of /proc", true, lists(&host.masked_paths, MASKED));
    faults.same("the read-only /proc/sys", true, lists(&host.readonly_paths, READ_ONLY));

    let profile = options(asked).iter().find_map(|o| o.strip_prefix("apparmor=")).map(Into::into);
    faults.if_asked("the AppArmor profile", &profile, &found.app_armor_profile);
    let networks = found.network_settings.iter().flat_map(|settings| &settings.networks).flatten();
    let networks: Vec<_> = networks.map(|(name, _)| name).filter(|name| *name != "none").collect();
    faults.same("the networks", Vec::new(), networks);

    // As (source, target, writable).
    let binds: BTreeSet<_> = (asked.mounts.iter().flatten())
        .map(|mount| (path(&mount.source), path(&mount.target), mount.read_only != Some(true)))
        .collect();
    let found_binds = (found.mounts.iter().flatten())
        .filter(|mount| mount.typ.as_deref() == Some("bind"))
        .map(|mount| (path(&mount.source), path(&mount.destination), mount.rw != Some(false)))
        .collect();
    faults.same("the host folders", binds, found_binds);
    faults.0
}

#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn same<T: PartialEq + Debug>(&mut self, what: &str, asked: T, found: T) {
        if asked != found {
            self.0.push(format!("{what}: asked for {asked:?}, found {found:?}"));
        }
    }

    fn if_asked<T: PartialEq + Debug>(&mut self, what: &str, asked: &Option<T>, found: &Option<T>) {
        match (asked, found) {
            (Some(asked), Some(found)) => self.same(what, asked, found),
            (Some(asked), None) => self.0.push(format!("{what}: asked for {asked:?}, found none")),
            (None, _) => {}
        }
    }
}

/// Newer daemons sort capabilities and give them their prefix.
fn names(capabilities: &Option<Vec<String>>) -> BTreeSet<&str> {
    capabilities.iter().flatten().map(|name| name.trim_start_matches("CAP_")).collect()
}

fn options(host: &HostConfig) -> BTreeSet<&str> {
    host.security_opt.iter().flatten().map(String::as_str).collect()
}

/// Docker drops doubled and trailing slashes, and so does the comparison of paths.
fn path(text: &Option<String>) -> PathBuf {
    text.clone().unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::{Value, json};

    use super::*;
    use crate::state::Home;

    fn plan() -> Plan {
        let state = tempfile::tempdir().unwrap();
        let (home, _) = Home::claim(state.path()).unwrap();
        let mut plan = Plan::hardened(&home, &["/guest"], &["KILL", "CHOWN"]);
        plan.bind_read_only(Path::new("/srv/data"), "/data/");
        plan.security_option("apparmor=rollfarm-slot".into());
        plan.host.memory = Some(1 << 30);
        plan.host.pids_limit = Some(64);
        plan
    }

    fn inspected() -> Value {
        json!({
            "AppArmorProfile": "rollfarm-slot",
            "Config": {"User": "0:0", "Entrypoint": ["/guest"]},
            "HostConfig": {
                "Privileged": false, "ReadonlyRootfs": true, "NetworkMode": "none",
                "IpcMode": "private", "CgroupnsMode": "private", "PidMode": "", "UTSMode": "",
                "Memory": 1 << 30, "PidsLimit": 64, "LogConfig": {"Type": "none", "Config": {}},
                "CapAdd": ["CAP_CHOWN", "CAP_KILL"], "CapDrop": ["ALL"], "Devices": null,
                "SecurityOpt": ["no-new-privileges", "apparmor=rollfarm-slot"],
                "MaskedPaths": ["/proc/acpi", "/proc/kcore"], "ReadonlyPaths": ["/proc/sys"],
            },
            "Mounts": [{"Type": "bind", "Source": "/srv/data", "Destination": "/data", "RW": false}],
            "NetworkSettings": {"Networks": {"none": {}}},
        })
    }

    fn faults_of(inspected: Value) -> Vec<String> {
        faults(&plan(), &serde_json::from_value(inspected).unwrap())
    }

    #[test]
    fn a_container_that_is_as_planned_passes() {
        assert_eq!(faults_of(inspected()), Vec::<String>::new());
    }

    #[test]
    fn each_weakened_setting_is_named() {
        let unconfined =
            json!(["no-new-privileges", "apparmor=rollfarm-slot", "seccomp=unconfined"]);
        for (pointer, value, named) in [
            ("/AppArmorProfile", json!(""), "AppArmor"),
            ("/Config/User", json!("app"), "user"),
            ("/Config/Entrypoint", json!(["/bin/sh"]), "entry point"),
            ("/HostConfig/Privileged", json!(true), "privileged"),
            ("/HostConfig/ReadonlyRootfs", json!(false), "read-only root"),
            ("/HostConfig/NetworkMode", json!("bridge"), "network mode"),
            ("/HostConfig/IpcMode", json!("host"), "IPC"),
            ("/HostConfig/CgroupnsMode", json!("host"), "cgroup namespace"),
            ("/HostConfig/PidMode", json!("host"), "pid namespace"),
            ("/HostConfig/UTSMode", json!("host"), "UTS"),
            ("/HostConfig/Memory", json!(0), "memory limit"),
            ("/HostConfig/PidsLimit", Value::Null, "pids limit"),
            ("/HostConfig/LogConfig/Type", json!("json-file"), "log driver"),
            ("/HostConfig/CapAdd", json!(["CHOWN", "KILL", "NET_RAW"]), "added"),
            ("/HostConfig/CapDrop", Value::Null, "dropped"),
            ("/HostConfig/Devices", json!([{"PathOnHost": "/dev/vda"}]), "devices"),
            ("/HostConfig/SecurityOpt", unconfined, "security options"),
            ("/HostConfig/MaskedPaths", json!([]), "masking"),
            ("/HostConfig/ReadonlyPaths", Value::Null, "/proc/sys"),
            ("/Mounts/0/RW", json!(true), "host folders"),
            ("/Mounts/0/Source", json!("/"), "host folders"),
            ("/NetworkSettings/Networks", json!({"bridge": {}}), "networks"),
        ] {
            let mut weakened = inspected();
            *weakened.pointer_mut(pointer).unwrap() = value;
            let faults = faults_of(weakened);
            assert!(
                matches!(&faults[..], [fault] if fault.contains(named)),
                "{pointer}: {faults:?}"
            );
        }
    }
}
