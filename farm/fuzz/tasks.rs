//! Tasks from strangers: as rows, as a Harbor folder, and as a message to the API.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use prost::Message;
use rollfarm::tasks;
use rollfarm_proto::v1::Task;

/// The input is cut into these at each 0xFF, which no text holds.
const HARBOR_FILES: [&str; 6] = [
    "task.toml",
    "tests/.harborignore",
    "environment/.dockerignore",
    "instruction.md",
    "tests/test.sh",
    "solution/solve.sh",
];

pub fn rows(data: &[u8], scratch: &Path) {
    let path = scratch.join("rows.jsonl");
    write(&path, data);
    load(&path);
    if let Ok(answers) = tasks::load_answers(&path) {
        assert!(!answers.is_empty() && answers.is_sorted_by_key(|answer| answer.line));
    }
}

pub fn harbor(data: &[u8], scratch: &Path) {
    let mut parts = data.split(|&byte| byte == 0xff);
    for name in HARBOR_FILES {
        write(&scratch.join(name), parts.next().unwrap_or_default());
    }
    for name in ["environment/Dockerfile", "environment/a/b.c", "tests/a/b.c"] {
        write(&scratch.join(name), b"FROM scratch\n");
    }
    load(scratch);
}

pub fn message(data: &[u8]) {
    if let Ok(task) = Task::decode(data)
        && tasks::validate(&task).is_ok()
    {
        survives_the_api(&task);
    }
}

/// Gives valid tasks with ids of their own, or an error that names the place.
fn load(path: &Path) {
    match tasks::load(path) {
        Ok(tasks) => {
            let ids: HashSet<_> = tasks.iter().map(|task| &task.id).collect();
            assert!(!tasks.is_empty() && ids.len() == tasks.len());
            tasks.iter().for_each(survives_the_api);
        }
        Err(error) => assert!(error.to_string().starts_with(&*path.to_string_lossy()), "{error}"),
    }
}

fn survives_the_api(task: &Task) {
    let received = Task::decode(&*task.encode_to_vec()).expect("a task decodes");
    assert_eq!(&received, task);
    assert_eq!(tasks::validate(&received), Ok(()));
}

fn write(path: &Path, content: &[u8]) {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, content)).expect("the scratch folder takes a file");
}
