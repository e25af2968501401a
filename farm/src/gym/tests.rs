use bytes::Bytes;
use proptest::prelude::*;
use serde_json::json;

use super::{Cell, Json, Round, Value};

fn message(head: &serde_json::Value, body: &[u8]) -> Bytes {
    let head = head.to_string();
    [&(head.len() as u32).to_le_bytes(), head.as_bytes(), body].concat().into()
}

fn written(head: serde_json::Value, body: &[u8], row: usize) -> Option<String> {
    let message = message(&head, body);
    let column = Value::read(&message)?;
    let mut json = Json::new(message.len(), 4);
    Some(String::from_utf8(json.of(Cell::Row(&column, row))?.to_vec()).unwrap())
}

#[test]
fn a_row_is_taken_from_each_part_of_a_nested_column() {
    let column = json!({"dict": [
        ["small", {"array": ["|i1", [2, 2], 0]}],
        [7, {"tuple": [["a", "b"], {"array": ["|u1", [2, 5], 0]}]}],
    ]});
    let row = written(column, &[1, 2, 255, 4, 5, 0, 0, 0, 0, 0], 1).unwrap();
    let large = json!({"dtype": "uint8", "shape": [5], "base64": "AAAAAAA="});
    let expected = json!({"small": [-1, 4], "7": ["b", large]});
    assert_eq!(serde_json::from_str::<serde_json::Value>(&row).unwrap(), expected);
}

#[test]
fn a_small_message_cannot_stand_for_endless_text() {
    assert_eq!(written(json!({"array": ["|u1", [1, 2, 0], 0]}), b"", 0).unwrap(), "[[],[]]");
    assert_eq!(written(json!({"array": ["|u1", [1, 1u64 << 60, 0], 0]}), b"", 0), None);
}

#[test]
fn a_reply_about_an_environment_that_was_not_asked_has_no_transitions() {
    let request = message(&json!({"dict": [["env", [5]]]}), b"");
    let envs = |at| {
        let reply = message(&json!({"dict": [["resets", {"dict": [["at", at]]}]]}), b"");
        let transitions = Round::read(&request, &reply)?.transitions;
        Some(transitions.iter().map(|it| it.env).collect::<Vec<_>>())
    };
    assert_eq!([json!([0]), json!([1]), json!([0, 0])].map(envs), [Some(vec![5]), None, None]);
}

proptest! {
    #[test]
    fn an_array_is_read_only_if_the_body_holds_it(
        shape in prop::collection::vec(prop_oneof![0..4u64, any::<u64>()], 0..4),
        at in prop_oneof![0..40u64, any::<u64>()],
        row in 0..4usize,
    ) {
        let bytes = shape.iter().try_fold(2u64, |bytes, &side| bytes.checked_mul(side));
        let fits = bytes.and_then(|bytes| bytes.checked_add(at)).is_some_and(|end| end <= 32);
        let head = json!({"array": ["<f2", shape, at]});
        prop_assert_eq!(Value::read(&message(&head, &[255; 32])).is_some(), fits);
        prop_assert!(written(head, &[255; 32], row).is_none() || fits);
    }
}
