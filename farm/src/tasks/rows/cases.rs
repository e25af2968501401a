//! Rows whose tests are pairs of stdin and stdout: APPS, TACO, CodeContests and their kin.

use bytes::Bytes;
use rollfarm_proto::v1::CasesCheck;
use rollfarm_proto::v1::cases_check::Case;
use rollfarm_proto::v1::verifier::Check;
use serde_json::Value;

use super::Problem;
use crate::tasks::json::{Field, Row};

/// Each of these holds cases, and a row's cases are those of all that it has. The last two stand
/// in the row itself.
pub const FIELDS: &[&str] = &[
    "input_output",
    "tests",
    "test_cases",
    "public_tests",
    "private_tests",
    "generated_tests",
    "public_test_cases",
    "private_test_cases",
    "inputs",
    "outputs",
];
const INPUT: &[&str] = &["input", "inputs", "stdin"];
const OUTPUT: &[&str] = &["output", "outputs", "expected_output", "stdout"];
const STATEMENT: &[&str] =
    &["question", "description", "problem", "question_content", "prompt", "instruction"];
/// CodeContests' number for the language.
const PYTHON_3: u64 = 3;

pub fn problem(row: &Row) -> Result<Problem, String> {
    refuse_calls(row)?;
    let (nested, flat) = FIELDS.split_at(FIELDS.len() - 2);
    let mut cases = Vec::new();
    if row.any(flat).is_some() {
        cases = paired(&row.require(&["inputs"])?, &row.require(&["outputs"])?)?;
    }
    for field in nested.iter().filter_map(|name| row.get(name)) {
        // APPS marks a problem with no tests by an empty string.
        if field.value != "" {
            cases.extend(field.unquoted(group)?);
        }
    }
    if cases.is_empty() {
        let name = row.require(FIELDS)?.name;
        return Err(format!(
            "field `{name}` holds no cases, so any answer would pass; drop the row"
        ));
    }
    Ok(Problem {
        // Some data sets keep chat messages under `prompt`.
        instruction: STATEMENT
            .iter()
            .find_map(|name| row.get(name)?.value.as_str())
            .unwrap_or_default()
            .into(),
        check: Check::Cases(CasesCheck { cases, argv: Vec::new() }),
        solution: match row.any(&["solution", "solutions", "canonical_solution"]) {
            Some(field) if field.value == "" => None,
            Some(field) if field.name == "solutions" => field.unquoted(first_python)?,
            Some(field) => Some(field.text()?.into()),
            None => None,
        },
        seconds: 0.0,
    })
}

/// A list of `{input, output}`, or an object of two lists.
fn group(field: &Field) -> Result<Vec<Case>, String> {
    if field.value.is_array() {
        let one = |item: &Field| {
            let row = item.row()?;
            refuse_calls(&row)?;
            case(&row.require(INPUT)?, &row.require(OUTPUT)?)
        };
        return field.items()?.iter().map(one).collect();
    }
    let row =
        field.row().map_err(|_| field.expected("a list of cases, or `inputs` and `outputs`"))?;
    refuse_calls(&row)?;
    paired(&row.require(&["inputs", "input"])?, &row.require(&["outputs", "output"])?)
}

fn paired(inputs: &Field, outputs: &Field) -> Result<Vec<Case>, String> {
    let (given, expected) = (inputs.items()?, outputs.items()?);
    if given.len() != expected.len() {
        return Err(format!(
            "field `{}` has {} items and `{}` has {}; they must pair up",
            inputs.name,
            given.len(),
            outputs.name,
            expected.len()
        ));
    }
    given.iter().zip(&expected).map(|(input, output)| case(input, output)).collect()
}

fn case(input: &Field, output: &Field) -> Result<Case, String> {
    // Python passes a carriage return on stdin through to the answer.
    let stdin = lines(input)?.replace("\r\n", "\n");
    Ok(Case { stdin: Bytes::from(stdin), expected_stdout: lines(output)?.into() })
}

/// A string, a whole number, or a list of those with one to a line.
fn lines(field: &Field) -> Result<String, String> {
    let line = |field: &Field| match field.value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(field.expected("a string")),
    };
    if !field.value.is_array() {
        return line(field);
    }
    field.items()?.iter().map(|item| Ok(line(item)? + "\n")).collect()
}

fn refuse_calls(row: &Row) -> Result<(), String> {
    let named = row.any(&["fn_name", "func_name"]).filter(|field| field.value != "");
    let typed = || {
        row.any(&["testtype", "type"])
            .filter(|field| field.value == "functional" || field.value == "function_call")
    };
    match named.or_else(typed) {
        Some(field) => Err(format!(
            "field `{}`: cases that call a function are not supported; drop such rows, or give \
             their tests as asserts in `test_list`",
            field.name
        )),
        None => Ok(()),
    }
}

/// From a list of programs, or from CodeContests' lists of languages and programs.
fn first_python(field: &Field) -> Result<Option<String>, String> {
    let program = if field.value.is_array() {
        field.items()?.into_iter().next()
    } else {
        let row = field.row()?;
        let languages = row.require(&["language"])?.items()?;
        let programs = row.require(&["solution"])?.items()?;
        let is_python =
            |language: &Field| language.value == PYTHON_3 || language.value == "PYTHON3";
        languages.iter().zip(programs).find(|(language, _)| is_python(language)).map(|pair| pair.1)
    };
    program.map(|program| Ok(program.text()?.into())).transpose()
}
