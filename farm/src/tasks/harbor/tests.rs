use std::os::unix::fs::symlink;

use proptest::prelude::*;
use rollfarm_proto::v1::network::Mode;
use tempfile::TempDir;

use super::*;

/// A tree with the task `one`, whose files are a working set changed by `files`.
fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let usual = [
        ("task.toml", ""),
        ("instruction.md", "<!-- a CANARY -->\n\nDo it.\n"),
        ("environment/Dockerfile", "FROM scratch\n"),
        ("tests/test.sh", "#!/bin/sh\n"),
    ];
    for (path, content) in usual.iter().chain(files) {
        let path = root.path().join("one").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

fn only(root: &TempDir) -> Task {
    let mut tasks = load(root.path()).unwrap();
    assert_eq!(tasks.len(), 1);
    tasks.remove(0)
}

fn paths(files: &[File]) -> Vec<&str> {
    files.iter().map(|file| &*file.path).collect()
}

fn command(verifier: &Verifier) -> &str {
    let Some(Check::Command(check)) = &verifier.check else { panic!("not a command") };
    &check.command
}

#[test]
fn limits_timeouts_users_and_variables_carry_over() {
    let config = r#"
        version = "1.0"
        artifacts = ["/app/log"]
        task = { name = "org/name", authors = [{ name = "A" }] }
        metadata = { difficulty = "hard", rollfarm = { keep_services = true, on_failure = "mask" } }
        agent = { timeout_sec = 90, user = 1000 }
        verifier = { timeout_sec = 30.5, user = "tester", env = { A = "${ROLLFARM_UNSET:-x}" } }
        [environment]
        cpus = "2"
        memory = "1.5G"
        storage_mb = 10240.0
        gpus = 0
        allow_internet = false
        workdir = "/srv"
        env = { B = "${PATH}", C = "${A}/${B}" }
    "#;
    let task = only(&tree(&[("task.toml", config)]));
    let (limits, verifier) = (task.limits.unwrap(), task.verifier.unwrap());
    assert_eq!((&*task.id, &*task.instruction), ("org/name", "Do it.\n"));
    assert_eq!((&*task.user, &*task.workdir, &*verifier.user), ("1000", "/srv", "tester"));
    assert_eq!((limits.memory_bytes, limits.disk_bytes), (1536 << 20, 10 << 30));
    assert_eq!((limits.cpus, limits.time_seconds, verifier.timeout_seconds), (2.0, 90.0, 30.5));
    assert_eq!((&*verifier.env["A"], &*task.env["C"]), ("x", "${A}/${B}"));
    assert_eq!(task.env["B"], std::env::var("PATH").unwrap());
    assert_eq!(task.network.unwrap().mode(), Mode::Unspecified);
    assert_eq!(verifier.on_failure, Some(OnFailure::MaskFailure(true)));
    assert!(verifier.keep_services && verifier.artifacts.is_empty());
}

#[test]
fn a_separate_verifier_gets_the_artifacts_and_its_own_image() {
    let config = "artifacts = ['/a', {source = '/b', destination = 'b'}]\n\
                  [verifier.environment]\nworkdir = '/my dir'\nmemory_mb = 4096";
    let task = only(&tree(&[("task.toml", config), ("tests/Dockerfile", "FROM scratch\n")]));
    let verifier = task.verifier.unwrap();
    assert_eq!(verifier.artifacts, ["/a", "/b", "/logs/artifacts"]);
    assert!(command(&verifier).starts_with("cd '/my dir' ") && verifier.files.is_empty());
    assert_eq!(paths(&verifier.build.unwrap().context), ["Dockerfile", "test.sh"]);
    assert_eq!(task.limits.unwrap().memory_bytes, 4 << 30);
    assert_eq!(task.network.unwrap().mode(), Mode::Public);
}

#[test]
fn ignored_files_stay_behind() {
    let task = only(&tree(&[
        ("environment/.dockerignore", "*\n!src/keep\n"),
        ("environment/src/keep", ""),
        ("environment/src/secret", ""),
        ("tests/.harborignore", "cache/\n"),
        ("tests/deep/cache/x", ""),
    ]));
    assert_eq!(paths(&task.build.unwrap().context), ["Dockerfile", "src/keep"]);
    assert_eq!(paths(&task.verifier.unwrap().files), ["/tests/deep", "/tests/test.sh"]);
}

#[test]
fn a_task_saved_on_windows_reads_like_a_clean_one() {
    let files = [
        ("task.toml", "[agent]\ntimeout_sec = 5\n"),
        ("instruction.md", "One.\nTwo.\n"),
        ("tests/test.sh", "#!/bin/sh\ntrue\n"),
        ("solution/solve.sh", "true\n"),
    ];
    let texts = files.map(|(_, text)| format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let saved: Vec<_> = files.iter().zip(&texts).map(|(file, text)| (file.0, &**text)).collect();
    let task = only(&tree(&saved));
    assert_eq!(task, only(&tree(&files)));
    assert_eq!(task.solution.unwrap().command, "bash /solution/solve.sh");
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (path, content, expected) in [
        ("environment/docker-compose.yaml", "", "Docker Compose"),
        ("task.toml", "environment.gpus = 1", "`environment.gpus`"),
        ("task.toml", "verifier.environment.tpu.type = 'v4'", "`verifier.environment.tpu`"),
        ("task.toml", "environment.os = 'Windows'", "`environment.os`"),
        ("task.toml", "[[environment.mcp_servers]]\nname = 'x'", "MCP servers"),
        ("task.toml", "environment.healthcheck.command = 'true'", "`environment.healthcheck`"),
        ("task.toml", "[[steps]]\nname = 'x'", "multi-step"),
        ("task.toml", "[[verifier.collect]]\ncommand = 'x'", "`verifier.collect`"),
        ("task.toml", "schema_version = '2.0'", "`schema_version`"),
        ("task.toml", "[agent]\n\ntimeout = 3", "line 3: `timeout = 3`: unknown field `timeout`"),
        ("task.toml", "[agent]\ntimeout_sec = 'x'", "line 2: `timeout_sec = 'x'`"),
        ("task.toml", "environment.memory_mb = -1", "expected a whole number"),
        ("task.toml", "[agent]\rtimeout_sec = 1\r", "line 1: `[agent]`: carriage return"),
        ("task.toml", "environment.memory = '2 gigs'", "`environment.memory`"),
        ("task.toml", "environment.allowed_hosts = ['a.test']", "needs `network_mode"),
        (
            "task.toml",
            "verifier.env.KEY = '${ROLLFARM_UNSET}'",
            "needs the variable ROLLFARM_UNSET",
        ),
        ("tests/.harborignore", "*.sh", "tests/test.sh is excluded"),
        ("../two/task.toml", "environment.docker_image = 'host'", "instruction.md is missing"),
    ] {
        let error = load(tree(&[(path, content)]).path()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_link_is_followed_only_within_its_task() {
    let root = tree(&[("../outside", "secret")]);
    let link = root.path().join("one/tests/link");
    let relink = |target| {
        let _ = fs::remove_file(&link);
        symlink(target, &link).unwrap();
        load(root.path()).map_err(|error| error.to_string())
    };
    let files = relink("../environment/Dockerfile").unwrap().remove(0).verifier.unwrap().files;
    assert_eq!(files[0].kind, Some(Kind::Content("FROM scratch\n".into())));
    assert!(relink("../../outside").unwrap_err().contains("outside its task"));
    assert!(relink(".").unwrap_err().contains("a folder that holds it"));
}

proptest! {
    #![proptest_config(crate::tasks::tests::seeded(128))]

    #[test]
    fn a_damaged_task_toml_gives_a_valid_task_or_an_error_that_says_where(
        at in any::<prop::sample::Index>(),
        length in 0..6usize,
        patch in r#"([\[\]{}"'=,.\\\n/é-]|\\u0000|nan|inf|1e99|0){0,2}"#,
    ) {
        let mut text = include_str!("../../../fuzz/task.toml").to_owned();
        let at = at.index(text.len() - length);
        text.replace_range(at..at + length, &patch);
        let root = tree(&[("task.toml", &text)]);
        match load(root.path()) {
            Ok(tasks) => prop_assert_eq!(validate(&tasks[0]), Ok(())),
            Err(error) => {
                prop_assert!(error.path.starts_with(root.path().join("one")));
                prop_assert!(error.line.is_none_or(|line| line <= text.lines().count() + 1));
            }
        }
    }

    #[test]
    fn whatever_is_ignored_before_it_the_last_pattern_decides(
        noise in r"([\[\]!^*?/\\\n.abé-]|\*\*){0,24}",
    ) {
        for (last, kept) in [("a.b", false), ("!a.b", true)] {
            let patterns = format!("{noise}\n{last}\n");
            let files = [("environment/.dockerignore", &*patterns), ("environment/a.b", "")];
            let context = only(&tree(&files)).build.unwrap().context;
            prop_assert_eq!(paths(&context).contains(&"a.b"), kept);
        }
    }
}
