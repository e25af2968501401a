use std::io::Write;

use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rollfarm_proto::v1::verifier::{Check, OnFailure};
use rollfarm_proto::v1::{CommandCheck, File, Limits, Solution, Verifier, file::Kind};
use serde_json::{Value, json};

use super::*;

fn humaneval(id: &str) -> Value {
    json!({"task_id": id, "prompt": "def f():\n", "entry_point": "f",
           "canonical_solution": "    return 1\n", "test": "def check(f):\n    assert f() == 1\n"})
}

fn with_file<T>(bytes: impl AsRef<[u8]>, read: fn(&Path) -> Result<T, Error>) -> Result<T, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("set.jsonl");
    std::fs::write(&path, bytes).unwrap();
    read(&path)
        .map_err(|error| error.to_string().replace(&format!("{}/", folder.path().display()), ""))
}

fn one(row: &Value) -> Task {
    with_file(row.to_string(), load).unwrap().remove(0)
}

fn check(task: &Task) -> Check {
    task.verifier.clone().unwrap().check.unwrap()
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let (a, b) = (humaneval("a"), humaneval("b"));
    let clean = format!("{a}\n{b}\n");
    let expected = with_file(&clean, load).unwrap();
    assert_eq!(expected.len(), 2);
    let mut zipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(clean.as_bytes()).unwrap();
    for variant in [
        format!("\u{feff}{a}\r\n\r\n  \r\n\u{feff}{b}").into_bytes(),
        format!("{:#}", json!([a, b])).into_bytes(),
        format!("{a:#}\n{b:#}").into_bytes(),
        zipped.finish().unwrap(),
    ] {
        assert_eq!(with_file(variant, load).unwrap(), expected);
    }
}

#[test]
fn a_bad_row_is_reported_with_its_file_line_and_field() {
    let good = humaneval("a");
    let changed = |name: &str, value| {
        let mut row = humaneval("b");
        row[name] = value;
        row.to_string()
    };
    for (row, expected) in [
        (changed("test", Value::Null), "field `test` is missing"),
        (
            changed("entry_point", json!(3)),
            "field `entry_point` should be a string, and is a number",
        ),
        (changed("timeout", json!(-1)), "timeout_seconds` is -1"),
        (good.to_string(), "the id `a` is also on line 1"),
        (r#"{"task_id": 1, "test_list": []}"#.into(), "field `test_list` is empty"),
        (
            r#"{"task_id": 1, "test_list": ["assert 1", 2]}"#.into(),
            "field `test_list[1]` should be",
        ),
        (r#"{"inputs": ["1"], "outputs": []}"#.into(), "`inputs` has 1 items and `outputs` has 0"),
        (r#"{"tests": [{"input": "1"}]}"#.into(), "field `tests[0].output` is missing"),
        (r#"{"input_output": "{\"fn_name\": \"f\"}"}"#.into(), "field `input_output.fn_name`"),
        (r#"{"input_output": ""}"#.into(), "field `input_output` holds no cases"),
        (r#"{"task_id": "a", "completion": ""}"#.into(), "--answers"),
        (r#"{"title": "x"}"#.into(), "its fields are: `title`"),
        (r#"{"task_id": "b", "#.into(), "not valid JSON"),
        ("7".into(), "not a number"),
        ("```json".into(), "a row is a JSON object, not ````json`"),
    ] {
        let error = with_file(format!("{good}\n\n{row}\n"), load).unwrap_err();
        assert!(error.starts_with("set.jsonl, line 3: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_file_that_is_not_utf8_rows_says_what_it_is() {
    let utf16: Vec<u8> = "{\"a\": 1}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, expected) in [
        ([&[0xff, 0xfe], &utf16[..]].concat(), "UTF-16"),
        (utf16, "UTF-16"),
        (b"\n{\"a\": \"\xe9\"}".to_vec(), "line 2: the text is not UTF-8"),
        (b"PAR1\x15".to_vec(), "Parquet"),
        (b"\x1f\x8b\x08".to_vec(), "cannot read it"),
        (b"\n".to_vec(), "no tasks"),
        (format!("[{}", humaneval("a")).into_bytes(), "cut short"),
    ] {
        let error = with_file(bytes, load).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn mbpp_rows_put_imports_and_set_up_before_their_asserts() {
    let task = one(&json!({"task_id": 11, "prompt": "Add.", "code": "def f(x): ...",
        "test_imports": ["import math"], "test_setup_code": "x = 1", "test_list": ["assert f(x)"]}));
    let Check::Python(python) = check(&task) else { panic!("not a Python check") };
    assert_eq!((&*task.id, &*python.tests), ("11", "import math\nx = 1\nassert f(x)"));
    assert!(task.instruction.starts_with("Add.") && task.instruction.contains("assert f(x)"));
}

#[test]
fn every_form_of_stdin_row_gives_the_same_cases_and_solution() {
    let lists = json!({"inputs": ["1\n", "2\n"], "outputs": ["a\n", "b\n"]});
    let pairs = json!([{"input": "1\r\n", "output": "a\n"}, {"input": [2], "output": ["b"]}]);
    let expected = one(&json!({"input_output": lists, "solution": "py3"}));
    assert_eq!(expected.id, "set/0");
    assert!(matches!(check(&expected), Check::Cases(check) if check.cases.len() == 2));
    for row in [
        json!({"input_output": lists.to_string(), "solutions": "[\"py3\", \"other\"]"}),
        json!({"inputs": lists["inputs"], "outputs": lists["outputs"], "solutions": ["py3"]}),
        json!({"test_cases": pairs, "solution": "py3"}),
        json!({"public_tests": {"input": ["1\n"], "output": ["a\n"]},
               "private_tests": {"input": [], "output": []},
               "generated_tests": {"input": ["2\n"], "output": ["b\n"]},
               "solutions": {"language": [2, 1, 3], "solution": ["c++", "py2", "py3"]}}),
    ] {
        assert_eq!(one(&row), expected, "{row}");
    }
}

#[test]
fn answers_survive_what_pythons_json_writes() {
    let text = r#"{"task_id": 11, "completion": "\ud83d \ud83d\ude00 \\ud83d NaN", "logprob": -Infinity}

        {"task_id": 11.0, "completion": "", "score": NaN}"#;
    let answer = |completion: &str, line| Answer {
        task_id: "11".into(),
        completion: completion.into(),
        line,
    };
    assert_eq!(
        with_file(text, load_answers).unwrap(),
        [answer("\u{fffd} \u{1f600} \\ud83d NaN", 1), answer("", 3)]
    );
    let error = with_file(r#"{"task_id": "a"}"#, load_answers).unwrap_err();
    assert_eq!(error, "set.jsonl, line 1: field `completion` is missing");
}

#[test]
fn a_digest_follows_the_tests_and_not_the_solution() {
    let task = one(&humaneval("a"));
    assert_eq!(digest(&task), digest(&Task { solution: None, ..task.clone() }));
    assert_ne!(digest(&task), digest(&Task { verifier: None, ..task.clone() }));
}

#[test]
fn the_samples_are_valid_and_have_solutions() {
    let samples = samples();
    assert_eq!(samples.len(), 10);
    for task in samples {
        validate(&task).unwrap();
        assert!(task.solution.is_some_and(|solution| solution != Solution::default()));
    }
}

#[test]
fn a_task_that_cannot_work_is_refused_by_field() {
    fn file(path: &str) -> File {
        File { path: path.into(), kind: Some(Kind::Content("".into())), mode: 0 }
    }
    type Change = fn(&mut Task, &mut Verifier);
    let changes: &[(Change, &str)] = &[
        (|task, _| task.id = " ".into(), "needs an `id`"),
        (|task, _| task.workdir = "app".into(), "`workdir`"),
        (|task, _| task.user = "a:b:c".into(), "`user`"),
        (|task, _| task.files = vec![file("a/../b")], "no `..`"),
        (
            |task, _| task.files = vec![file("a/b"), file("a.c"), file("./a")],
            "both a file and a folder",
        ),
        (|task, _| task.env = [("A=B".into(), String::new())].into(), "variable's name"),
        (|task, _| task.setup = "\0".into(), "`setup` holds a NUL"),
        (|task, _| task.build = Some(Default::default()), "has no \"Dockerfile\""),
        (
            |task, _| task.limits = Some(Limits { cpus: f64::NAN, ..Limits::default() }),
            "`limits.cpus`",
        ),
        (|_, verifier| verifier.check = None, "needs a command"),
        (|_, verifier| verifier.artifacts = vec!["//".into()], "`verifier.artifacts`"),
        (
            |_, verifier| verifier.artifacts = vec!["/logs/./verifier/x".into()],
            "`verifier.artifacts`",
        ),
        (|_, verifier| verifier.policy_user = "0:7".into(), "is root"),
        (
            |_, verifier| (verifier.keep_services, verifier.runtime) = (true, "local".into()),
            "keep_services",
        ),
        (
            |_, verifier| verifier.on_failure = Some(OnFailure::FailureReward(f64::NAN)),
            "on_failure",
        ),
    ];
    for (change, expected) in changes {
        let mut task = Task { id: "t".into(), ..Task::default() };
        validate(&task).unwrap();
        let check = Check::Command(CommandCheck { command: "true".into(), reward: 0 });
        let mut verifier = Verifier { check: Some(check), ..Verifier::default() };
        change(&mut task, &mut verifier);
        let error = validate(&Task { verifier: Some(verifier), ..task }).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_text_comes_through_an_answer_unchanged(text in r#"(\PC|["\\\n]|NaN|\\ud800)*"#) {
        let row = json!({"task_id": "a", "completion": text}).to_string();
        prop_assert_eq!(&with_file(row, load_answers).unwrap()[0].completion, &text);
    }

    #[test]
    fn any_text_comes_through_a_row_unchanged(prompt in r#"(\PC|["\\\n]|NaN|\\ud800)*"#) {
        let mut row = humaneval("a");
        row["prompt"] = json!(prompt);
        let tasks = parse_rows(Path::new("set"), &row.to_string()).unwrap();
        prop_assert_eq!(&tasks[0].instruction, &prompt);
    }

    #[test]
    fn a_damaged_file_gives_valid_tasks_or_a_line_within_it(
        at in any::<prop::sample::Index>(),
        length in 0..40usize,
        patch in r#"([\[\]{}",:\\\né]|\\ud800|\\u|NaN|-|null|1)*"#,
    ) {
        let mut text = include_str!("samples.jsonl").to_owned();
        let at = at.index(text.len() - length);
        text.replace_range(at..at + length, &patch);
        match parse_rows(Path::new("set"), &text) {
            Ok(tasks) => prop_assert!(tasks.iter().all(|task| validate(task).is_ok())),
            Err(error) => prop_assert!(error.line.is_some_and(|line| line <= text.lines().count() + 1)),
        }
    }
}
