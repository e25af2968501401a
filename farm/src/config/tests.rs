use serde_json::Value;

use super::load::Source;
use super::*;

const REFERENCE: &str = include_str!("../../../configs/farm.toml");

fn read(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let variables: Vec<_> =
        variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Config::read(&Source { name: "my.toml", text }, &variables).map_err(|error| error.to_string())
}

fn sections(config: &Config) -> Vec<(String, Value)> {
    let halves = [serde_json::to_value(config), serde_json::to_value(&config.worker)];
    halves.into_iter().flat_map(|half| half.unwrap().as_object().unwrap().clone()).collect()
}

#[test]
fn the_reference_file_holds_only_defaults() {
    let defaults = sections(&Config::default());
    assert_eq!(sections(&read(REFERENCE, &[]).unwrap()), defaults);
}

#[test]
fn the_reference_file_shows_every_key() {
    let is_example = |line: &&str| line.split(' ').nth(1) == Some("=");
    let lines =
        REFERENCE.lines().map(|line| line.strip_prefix("# ").filter(is_example).unwrap_or(line));
    let text = lines.collect::<Vec<_>>().join("\n");
    read(&text, &[]).unwrap();
    let shown: toml::Table = text.parse().unwrap();
    for (section, keys) in sections(&Config::default()) {
        let shown = shown.get(&section).unwrap_or_else(|| panic!("add [{section}] to farm.toml"));
        for key in keys.as_object().unwrap().keys() {
            assert!(shown.get(key).is_some(), "add `{section}.{key}` to configs/farm.toml");
        }
    }
}

#[test]
fn a_file_with_a_bom_and_crlf_reads_like_a_clean_one() {
    let config =
        read("\u{feff}[queue]\r\n\r\nsize = 7\r\n[worker]\r\nname = \"w\"\r\n", &[]).unwrap();
    assert_eq!((config.queue.size, config.worker.worker.name.as_str()), (7, "w"));
}

#[test]
fn a_variable_overrides_the_file_and_is_read_as_its_keys_type() {
    let variables = [
        ("ROLLFARM_QUEUE_SIZE", "9"),
        ("ROLLFARM_LIMITS_CPUS", "2"),
        ("ROLLFARM_MAX_LIMITS_MEMORY", "2GiB"),
        ("ROLLFARM_FARM_RUNTIME", "local"),
        ("ROLLFARM_FARM_IMAGE", ""),
        ("ROLLFARM_WORKER_NAME", "007"),
        ("ROLLFARM_DOCKER_CGROUP_PARENT", "true"),
        ("ROLLFARM_WORKER_WARM_INTERPRETER", "false"),
        ("ROLLFARM_WORKER_RUNTIMES", "local, docker"),
        ("ROLLFARM_NETWORK_ALLOW_PRIVATE", r#"["10.0.0.1"]"#),
        ("ROLLFARM_MOUNTS_DATA", "/srv/data"),
        ("ROLLFARM_URL", "not a setting"),
        ("ROLLFARM_FARM_SERVICE_HOST", "10.0.0.5"),
        ("ROLLFARM_FARM_SERVICE_PORT_GRPC", "7440"),
        ("ROLLFARM_FARM_PORT", "tcp://10.0.0.5:7440"),
        ("ROLLFARM_FARM_PORT_7440_TCP_PROTO", "tcp"),
    ];
    let Config { farm, queue, limits, max_limits, worker, .. } =
        read("[queue]\nsize = 7\nwait = \"5s\"", &variables).unwrap();
    assert_eq!((queue.size, queue.wait.as_secs()), (9, 5));
    assert_eq!((limits.cpus, max_limits.memory), (2.0, ByteSize::gib(2)));
    assert_eq!((farm.runtime.as_deref(), farm.image.as_str()), (Some("local"), "host"));
    assert_eq!((&*worker.worker.name, &*worker.docker.cgroup_parent), ("007", "true"));
    assert!(!worker.worker.warm_interpreter);
    assert_eq!(worker.worker.runtimes, ["local", "docker"]);
    let allowed: Vec<String> = worker.network.allow_private.into_iter().map(Into::into).collect();
    assert_eq!(allowed, ["10.0.0.1/32"]);
    assert_eq!(worker.mounts["data"], PathBuf::from("/srv/data"));
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    for (text, expected) in [
        ("[queue]\n\nsise = 1", "my.toml, line 3: `sise = 1`: unknown field `sise`"),
        ("[queue]\n[worker]\nnam = 1", "my.toml, line 3: `nam = 1`: unknown field `nam`"),
        ("\u{feff}\r\n[qeue]\r\n", "my.toml, line 2: `qeue` is not a section"),
        ("[farm]\nlease = 5", "my.toml, line 2: `lease = 5`: invalid type"),
        ("[farm]\nlease = \"5", "my.toml, line 2: "),
        ("[farm]\nlease = \"0s\"", "`farm.lease` must be between"),
        ("[farm]\nweakest_runtime = 'vm'", "`farm.weakest_runtime` is \"vm\"; there is local, "),
        ("[farm]\nruntime = 'local'\nweakest_runtime = 'docker'", "`farm.runtime` is weaker"),
        ("[limits]\nmemory = 512", "`limits.memory` must be at least 6"),
        ("[limits]\ncpus = nan", "`limits.cpus` must be above 0"),
        ("[limits]\nmemory = \"1TiB\"", "`limits.memory` must be above 0 and at most `max_limits"),
    ] {
        let error = read(text, &[]).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_mistake_in_a_variable_is_named() {
    for (name, value, expected) in [
        ("ROLLFARM_QUEUE_SISE", "1", "unknown field `sise`"),
        ("ROLLFARM_QUEUE_SIZE", "-1", "expected usize"),
        ("ROLLFARM_FARM_LEASE", "soon", "expected a duration"),
    ] {
        let error = read("", &[(name, value)]).unwrap_err();
        assert!(error.starts_with(name) && error.contains(expected), "{error}");
    }
}
