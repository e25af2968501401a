//! Turns one row of a code data set into a task.

mod cases;

use rollfarm_proto::v1::verifier::Check;
use rollfarm_proto::v1::{PythonCheck, Solution, Task, Verifier};

use super::json::{Field, Row};

const WORKDIR: &str = "/app";
const ID_FIELDS: &[&str] = &["task_id", "problem_id", "question_id", "id", "name"];
/// human-eval's own limit.
const HUMANEVAL_SECONDS: f64 = 3.0;
const MAX_FIELDS_SHOWN: usize = 12;

/// What the forms of row differ in.
struct Problem {
    instruction: String,
    check: Check,
    solution: Option<String>,
    /// Zero for the default.
    seconds: f64,
}

pub fn task(row: Row, default_id: impl FnOnce() -> String) -> Result<Task, String> {
    let problem = if row.any(&["test_list", "test_setup_code", "test_imports"]).is_some() {
        mbpp(&row)?
    } else if row.any(&["test", "canonical_solution"]).is_some_and(|field| field.value.is_string())
    {
        humaneval(&row)?
    } else if row.any(cases::FIELDS).is_some() {
        cases::problem(&row)?
    } else if row.get("entry_point").is_some() {
        humaneval(&row)?
    } else {
        return Err(unknown_form(&row));
    };
    let timeout_seconds = match row.get("timeout") {
        Some(field) => field.value.as_f64().ok_or_else(|| field.expected("a number of seconds"))?,
        None => problem.seconds,
    };
    Ok(Task {
        id: row.any(ID_FIELDS).map(|field| field.id()).transpose()?.unwrap_or_else(default_id),
        instruction: problem.instruction,
        image: row.text(&["docker_image"])?.into(),
        workdir: WORKDIR.into(),
        verifier: Some(Verifier {
            check: Some(problem.check),
            timeout_seconds,
            ..Verifier::default()
        }),
        solution: problem
            .solution
            .map(|answer| Solution { answer: Some(answer), ..Solution::default() }),
        ..Task::default()
    })
}

fn humaneval(row: &Row) -> Result<Problem, String> {
    row.require(&["task_id"])?;
    let prompt = row.require(&["prompt"])?.text()?;
    let tests = filled(&row.require(&["test"])?)?;
    if !tests.contains("check") {
        return Err("field `test` should define `check(candidate)`, and does not".into());
    }
    Ok(Problem {
        instruction: prompt.into(),
        check: Check::Python(PythonCheck {
            prefix: prompt.into(),
            tests: tests.into(),
            entry_point: filled(&row.require(&["entry_point"])?)?.trim().into(),
        }),
        solution: solution(row, "canonical_solution")?,
        seconds: HUMANEVAL_SECONDS,
    })
}

fn mbpp(row: &Row) -> Result<Problem, String> {
    let statements = |field: &Field| -> Result<Vec<String>, String> {
        field.unquoted(|list| list.items()?.iter().map(|item| Ok(filled(item)?.into())).collect())
    };
    row.require(&["task_id"])?;
    let asserts = statements(&row.require(&["test_list"])?)?;
    let first = asserts.first().ok_or("field `test_list` is empty, so any answer would pass")?;
    // The description does not name the function, so MBPP's prompts show a test.
    let instruction = format!("{}\nIt must pass:\n{first}\n", row.text(&["text", "prompt"])?);
    let mut tests = row.get("test_imports").as_ref().map_or(Ok(Vec::new()), statements)?;
    tests.push(row.text(&["test_setup_code"])?.into());
    tests.extend(asserts);
    Ok(Problem {
        instruction,
        check: Check::Python(PythonCheck {
            tests: tests.join("\n").trim_start().into(),
            ..PythonCheck::default()
        }),
        solution: solution(row, "code")?,
        seconds: 0.0,
    })
}

fn filled<'a>(field: &Field<'a>) -> Result<&'a str, String> {
    let text = field.text()?;
    if text.trim().is_empty() {
        return Err(format!("field `{}` is empty", field.name));
    }
    Ok(text)
}

fn solution(row: &Row, name: &str) -> Result<Option<String>, String> {
    row.get(name).map(|field| Ok(field.text()?.into())).transpose()
}

fn unknown_form(row: &Row) -> String {
    if row.get("completion").is_some() {
        return "this row is an answer, not a task; give the file to --answers".into();
    }
    let names: Vec<_> = row
        .names()
        .take(MAX_FIELDS_SHOWN)
        .map(|name| format!("`{}`", name.escape_debug()))
        .collect();
    format!(
        "the row has no tests: it needs `test` and `entry_point` (HumanEval), `test_list` (MBPP), \
         or `inputs` and `outputs` (stdin and stdout); its fields are: {}",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    )
}
