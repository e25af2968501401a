//! Files of JSON objects, as people and Python save them: one to a line, or in one array.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde_json::{Deserializer, Map, Value};

use super::Error;

/// The most that a file may hold once it is uncompressed.
const MAX_FILE_BYTES: u64 = 16 << 30;
const MAX_QUOTED: usize = 80;
const BOM: char = '\u{feff}';

/// Reads a text file, compressed with gzip or not.
pub fn read(path: &Path) -> Result<String, Error> {
    let failed = |error| Error::new(path, format_args!("cannot read it: {error}"));
    let mut file = BufReader::new(File::open(path).map_err(failed)?);
    let reader: Box<dyn Read> = match file.fill_buf().map_err(failed)? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        _ => Box::new(file),
    };
    let mut bytes = Vec::new();
    if reader.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(failed)? as u64 == MAX_FILE_BYTES
    {
        return Err(Error::new(
            path,
            format_args!("it is over {} GiB; split it", MAX_FILE_BYTES >> 30),
        ));
    }
    decode(path, bytes)
}

pub fn decode(path: &Path, bytes: Vec<u8>) -> Result<String, Error> {
    match bytes[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, 0, ..] | [_, 0, _, 0, ..] => {
            return Err(Error::new(path, "it is UTF-16; save it as UTF-8"));
        }
        [b'P', b'A', b'R', b'1', ..] => {
            return Err(Error::new(path, "it is Parquet; export it as JSON Lines"));
        }
        _ => {}
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let line = 1 + newlines(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
        Error::at(path, line, "the text is not UTF-8; save the file as UTF-8")
    })?;
    if text.starts_with(BOM) {
        text.remove(0);
    }
    Ok(text)
}

pub fn newlines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// As much of a line as an error should quote.
pub fn start_of(text: &str) -> String {
    let line = text.trim_start().split(['\n', '\r']).next().unwrap_or_default();
    line.trim_end().chars().take(MAX_QUOTED).collect()
}

/// Calls `each` with every row and the line that it starts on.
pub fn each_row(
    path: &Path,
    text: &str,
    mut each: impl FnMut(usize, Row) -> Result<(), String>,
) -> Result<(), Error> {
    let text = standard(text);
    let mut rest = &*text;
    let mut line = 1;
    let mut in_array = false;
    loop {
        // Joining files leaves byte order marks between rows.
        let start = rest.trim_start_matches(|c: char| c.is_whitespace() || c == BOM || c == ',');
        line += newlines(&rest.as_bytes()[..rest.len() - start.len()]);
        if let Some(after) = start.strip_prefix(if in_array { ']' } else { '[' }) {
            (rest, in_array) = (after, !in_array);
            continue;
        }
        let mut values = Deserializer::from_str(start).into_iter::<Value>();
        match values.next() {
            None if in_array => {
                return Err(Error::at(path, line, "the array has no `]`; is the file cut short?"));
            }
            None => return Ok(()),
            Some(Ok(Value::Object(fields))) => {
                each(line, Row::new(&fields)).map_err(|message| Error::at(path, line, message))?;
            }
            Some(Ok(other)) => {
                let found = kind(&other);
                return Err(Error::at(
                    path,
                    line,
                    format_args!("a row is a JSON object, not {found}"),
                ));
            }
            Some(Err(_)) if !start.starts_with('{') => {
                let message = format!("a row is a JSON object, not `{}`", start_of(start));
                return Err(Error::at(path, line, message));
            }
            Some(Err(error)) => return Err(Error::at(path, line, syntax(&error, line))),
        }
        let (row, after) = start.split_at(values.byte_offset());
        line += newlines(row.as_bytes());
        rest = after;
    }
}

/// serde_json counts lines from the start of the row, which is on line `first` of the file.
fn syntax(error: &serde_json::Error, first: usize) -> String {
    let message = error.to_string();
    let what = message.split(" at line ").next().unwrap_or_default();
    match error.line() {
        0 | 1 => format!("the row is not valid JSON: {what} at column {}", error.column()),
        line => format!("the row is not valid JSON: {what} on line {}", first + line - 1),
    }
}

/// Rewrites what Python's `json` writes and the standard forbids: a lone surrogate becomes U+FFFD,
/// and `NaN` and `Infinity` become `null`.
fn standard(text: &str) -> Cow<'_, str> {
    let bytes = text.as_bytes();
    let escape =
        |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut rewritten = String::new();
    let (mut at, mut copied, mut in_string) = (0, 0, false);
    while let Some(&byte) = bytes.get(at) {
        let (length, replacement) = match byte {
            b'"' => {
                in_string = !in_string;
                (1, None)
            }
            b'\\' => match escape(at) {
                Some(0xd800..0xdc00) if matches!(escape(at + 6), Some(0xdc00..0xe000)) => {
                    (12, None)
                }
                Some(0xd800..0xe000) => (6, Some("\\ufffd")),
                _ => (2, None),
            },
            b'N' | b'I' | b'-' if !in_string => ["NaN", "Infinity", "-Infinity"]
                .iter()
                .find(|word| bytes[at..].starts_with(word.as_bytes()))
                .map_or((1, None), |word| (word.len(), Some("null"))),
            _ => (1, None),
        };
        if let Some(replacement) = replacement {
            rewritten.extend([&text[copied..at], replacement]);
            copied = at + length;
        }
        at += length;
    }
    if copied == 0 { text.into() } else { (rewritten + &text[copied..]).into() }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "true or false",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

/// An object's fields, whose errors name them. A field that is `null` counts as absent.
pub struct Row<'a> {
    fields: &'a Map<String, Value>,
    /// The way to this object, such as `tests[2].`.
    prefix: String,
}

impl<'a> Row<'a> {
    fn new(fields: &'a Map<String, Value>) -> Self {
        Self { fields, prefix: String::new() }
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let value = self.fields.get(name).filter(|value| !value.is_null())?;
        Some(Field { value, name: format!("{}{name}", self.prefix) })
    }

    /// The first of a field's spellings that the row has.
    pub fn any(&self, names: &[&str]) -> Option<Field<'a>> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn require(&self, names: &[&str]) -> Result<Field<'a>, String> {
        let usual = names.first().unwrap_or(&"");
        self.any(names).ok_or_else(|| format!("field `{}{usual}` is missing", self.prefix))
    }

    /// The text of an optional field, or none.
    pub fn text(&self, names: &[&str]) -> Result<&'a str, String> {
        self.any(names).map_or(Ok(""), |field| field.text())
    }

    pub fn names(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.fields.keys()
    }
}

pub struct Field<'a> {
    pub value: &'a Value,
    pub name: String,
}

impl<'a> Field<'a> {
    pub fn expected(&self, what: &str) -> String {
        format!("field `{}` should be {what}, and is {}", self.name, kind(self.value))
    }

    pub fn text(&self) -> Result<&'a str, String> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn id(&self) -> Result<String, String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            // A data frame that had a gap in the column writes 11 as 11.0.
            Value::Number(number) => Ok(number.to_string().trim_end_matches(".0").into()),
            _ => Err(self.expected("a string or a number")),
        }
    }

    pub fn items(&self) -> Result<Vec<Field<'a>>, String> {
        let items = self.value.as_array().ok_or_else(|| self.expected("a list"))?;
        let item = |(index, value)| Field { value, name: format!("{}[{index}]", self.name) };
        Ok(items.iter().enumerate().map(item).collect())
    }

    pub fn row(&self) -> Result<Row<'a>, String> {
        let fields = self.value.as_object().ok_or_else(|| self.expected("an object"))?;
        Ok(Row { fields, prefix: format!("{}.", self.name) })
    }

    /// Reads a list or object that may be stored as JSON inside a string.
    pub fn unquoted<T>(&self, read: impl FnOnce(&Field) -> Result<T, String>) -> Result<T, String> {
        let Value::String(text) = self.value else { return read(self) };
        let value = serde_json::from_str(&standard(text)).map_err(|error| {
            format!("field `{}` is a string that is not JSON: {error}", self.name)
        })?;
        read(&Field { value: &value, name: self.name.clone() })
    }
}
