//! Finds a field's JSON as it was written. Parsing and writing it again could round a float.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Deserializer;

/// `object` is valid JSON. A field that is null counts as absent.
pub fn field<'a>(object: &'a str, name: &str) -> Option<&'a str> {
    let mut rest = object.trim_start().strip_prefix('{')?;
    loop {
        let (key, after) = first::<String>(rest)?;
        let value = after.strip_prefix(':')?;
        let (IgnoredAny, after) = first(value)?;
        if key == name {
            return Some(value[..value.len() - after.len()].trim()).filter(|&text| text != "null");
        }
        rest = after.strip_prefix(',')?;
    }
}

fn first<T: DeserializeOwned>(text: &str) -> Option<(T, &str)> {
    let mut values = Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, text[values.byte_offset()..].trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_as_written_and_only_at_the_top() {
        let object = r#" { "a" : {"b": "},"}, "b":0.10000000000000009, "c":null,"\u0064":1}"#;
        let found = ["a", "b", "c", "d", "e"].map(|name| field(object, name));
        assert_eq!(
            found,
            [Some(r#"{"b": "},"}"#), Some("0.10000000000000009"), None, Some("1"), None]
        );
    }
}
