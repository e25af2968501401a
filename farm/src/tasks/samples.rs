//! Small tasks that come with the program, and need at most `python3` and `sh` on the machine.

use std::path::Path;

use rollfarm_proto::v1::verifier::Check;
use rollfarm_proto::v1::{CommandCheck, File, Solution, Task, Verifier, file::Kind};

const IMAGE: &str = "host";
/// A Python from pyenv, uv or conda is no part of that image.
const PYTHONS: [&str; 3] = ["/usr/local/bin/python3", "/usr/bin/python3", "/bin/python3"];

/// Those that this machine can run.
pub fn samples() -> Vec<Task> {
    let mut tasks = Vec::new();
    if PYTHONS.iter().any(|path| Path::new(path).exists()) {
        let rows = super::parse_rows(Path::new("samples"), include_str!("samples.jsonl"));
        tasks = rows.expect("a test reads the bundled rows");
    } else {
        eprintln!("rollfarm: there is no /usr/bin/python3, so the Python samples are left out");
    }
    tasks.extend([
        repair(
            "samples/fix-add",
            "add.sh should print the sum of its two arguments.",
            ("add.sh", "echo $(($1 - $2))\n"),
            "echo 'echo $(($1 + $2))' > add.sh",
            r#"test "$(sh add.sh 2 3)" = 5 && test "$(sh add.sh -4 10)" = 6"#,
        ),
        repair(
            "samples/fix-quoting",
            "count.sh should print how many of its arguments are not empty, spaces or no spaces.",
            ("count.sh", "n=0\nfor word in $*; do n=$((n + 1)); done\necho $n\n"),
            r#"echo 'n=0; for word; do [ -z "$word" ] || n=$((n + 1)); done; echo $n' > count.sh"#,
            r#"test "$(sh count.sh 'a b' '' c)" = 2 && test "$(sh count.sh)" = 0"#,
        ),
    ]);
    for task in &mut tasks {
        task.image = IMAGE.into();
    }
    tasks
}

/// A script with a bug, graded in a clean sandbox.
fn repair(id: &str, goal: &str, script: (&str, &'static str), fix: &str, test: &str) -> Task {
    let (path, source) = script;
    Task {
        id: id.into(),
        instruction: goal.into(),
        workdir: "/app".into(),
        files: vec![File { path: path.into(), kind: Some(Kind::Content(source.into())), mode: 0 }],
        verifier: Some(Verifier {
            check: Some(Check::Command(CommandCheck { command: test.into(), reward: 0 })),
            artifacts: vec![path.into()],
            ..Verifier::default()
        }),
        solution: Some(Solution { command: fix.into(), ..Solution::default() }),
        ..Task::default()
    }
}
