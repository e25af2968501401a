//! A message as a tree, whose arrays are slices of its body.

use std::borrow::Cow;

use arrow::datatypes::{ArrowPrimitiveType, Float16Type};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value as Head;

const MAX_HEAD_BYTES: usize = 8 << 20;
/// As in NumPy.
const MAX_DIMENSIONS: usize = 64;

type Half = <Float16Type as ArrowPrimitiveType>::Native;

pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Bytes),
    Bytes(Bytes),
    /// Text that is known to be JSON.
    Json(String),
    Array(Array),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Dict(Vec<(Value, Value)>),
}

/// A value, or one row of a column.
#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Whole(&'a Value),
    Row(&'a Value, usize),
}

pub struct Array {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) data: Bytes,
}

#[derive(Clone, Copy)]
pub(super) struct Dtype {
    pub name: &'static str,
    pub size: usize,
    /// Takes `size` bytes.
    pub read: fn(&[u8]) -> Number,
}

pub(super) enum Number {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
}

impl Value {
    pub fn read(message: &Bytes) -> Option<Self> {
        let (&length, rest) = message.split_first_chunk()?;
        let length =
            Some(u32::from_le_bytes(length) as usize).filter(|&it| it <= MAX_HEAD_BYTES)?;
        let (head, body) = rest.split_at_checked(length)?;
        Self::of(serde_json::from_slice(head).ok()?, &message.slice_ref(body))
    }

    /// The parser of the head has bounded its depth.
    fn of(head: Head, body: &Bytes) -> Option<Self> {
        let all = |items: Vec<Head>| -> Option<Vec<Self>> {
            items.into_iter().map(|item| Self::of(item, body)).collect()
        };
        let (kind, content) = match head {
            Head::Null => return Some(Self::Null),
            Head::Bool(value) => return Some(Self::Bool(value)),
            Head::Number(number) => return number.as_i64().map(Self::Integer),
            Head::String(text) => return Some(Self::Text(text.into())),
            Head::Array(items) => return all(items).map(Self::List),
            Head::Object(fields) => fields.into_iter().next()?,
        };
        match (kind.as_str(), content) {
            ("tuple" | "graph", Head::Array(items)) => all(items).map(Self::Tuple),
            ("dict", Head::Array(pairs)) => {
                let pair = |pair| {
                    let Head::Array(pair) = pair else { return None };
                    let [key, value] = <[Head; 2]>::try_from(pair).ok()?;
                    Self::of(key, body).zip(Self::of(value, body))
                };
                pairs.into_iter().map(pair).collect::<Option<_>>().map(Self::Dict)
            }
            ("array" | "scalar", content) => Array::of(&content, body).map(Self::Array),
            ("float", at) => Some(Self::Float(f64::from_le_bytes(bytes(&slice(body, &at, 8)?)))),
            ("text" | "bytes", content) => {
                let data = slice(body, &content[0], size(&content[1])?)?;
                Some(if kind == "text" { Self::Text(data) } else { Self::Bytes(data) })
            }
            ("int" | "json", Head::String(text)) => {
                serde_json::from_str::<IgnoredAny>(&text).is_ok().then_some(Self::Json(text))
            }
            _ => None,
        }
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Dict(pairs) = self else { return None };
        let is_named = |key: &Self| matches!(key, Self::Text(text) if text == name);
        pairs.iter().find(|(key, _)| is_named(key)).map(|(_, value)| value)
    }

    pub(super) fn text(&self) -> Option<Cow<'_, str>> {
        let Self::Text(text) = self else { return None };
        Some(String::from_utf8_lossy(text))
    }

    /// Of a column of numbers.
    pub(super) fn rows(&self) -> Option<usize> {
        match self {
            Self::Array(array) if let [rows] = array.shape[..] => Some(rows),
            Self::List(items) => Some(items.len()),
            _ => None,
        }
    }

    pub(super) fn number(&self, row: usize) -> Option<f64> {
        match self {
            Self::Array(Array { dtype, data, .. }) => {
                Some(match (dtype.read)(data.chunks_exact(dtype.size).nth(row)?) {
                    Number::Bool(value) => value.into(),
                    Number::Signed(value) => value as f64,
                    Number::Unsigned(value) => value as f64,
                    Number::Single(value) => value.into(),
                    Number::Double(value) => value,
                })
            }
            Self::List(items) if let Self::Integer(value) = items.get(row)? => Some(*value as f64),
            _ => None,
        }
    }
}

impl Array {
    fn of(content: &Head, body: &Bytes) -> Option<Self> {
        let dtype = Dtype::of(content[0].as_str()?)?;
        let shape = content[1].as_array().filter(|shape| shape.len() <= MAX_DIMENSIONS)?;
        let shape: Vec<usize> = shape.iter().map(size).collect::<Option<_>>()?;
        let bytes = shape.iter().try_fold(dtype.size, |bytes, &side| bytes.checked_mul(side))?;
        Some(Self { dtype, shape, data: slice(body, &content[2], bytes)? })
    }
}

impl Dtype {
    fn of(code: &str) -> Option<Self> {
        use Number::{Bool, Double, Signed, Single, Unsigned};
        let (name, size, read): (_, _, fn(&[u8]) -> Number) = match code {
            "|b1" => ("bool", 1, |it| Bool(it != [0])),
            "|i1" => ("int8", 1, |it| Signed(i8::from_le_bytes(bytes(it)).into())),
            "<i2" => ("int16", 2, |it| Signed(i16::from_le_bytes(bytes(it)).into())),
            "<i4" => ("int32", 4, |it| Signed(i32::from_le_bytes(bytes(it)).into())),
            "<i8" => ("int64", 8, |it| Signed(i64::from_le_bytes(bytes(it)))),
            "|u1" => ("uint8", 1, |it| Unsigned(u8::from_le_bytes(bytes(it)).into())),
            "<u2" => ("uint16", 2, |it| Unsigned(u16::from_le_bytes(bytes(it)).into())),
            "<u4" => ("uint32", 4, |it| Unsigned(u32::from_le_bytes(bytes(it)).into())),
            "<u8" => ("uint64", 8, |it| Unsigned(u64::from_le_bytes(bytes(it)))),
            "<f2" => ("float16", 2, |it| Single(Half::from_le_bytes(bytes(it)).to_f32())),
            "<f4" => ("float32", 4, |it| Single(f32::from_le_bytes(bytes(it)))),
            "<f8" => ("float64", 8, |it| Double(f64::from_le_bytes(bytes(it)))),
            _ => return None,
        };
        Some(Self { name, size, read })
    }
}

fn bytes<const N: usize>(data: &[u8]) -> [u8; N] {
    data.first_chunk().copied().unwrap_or([0; N])
}

fn size(head: &Head) -> Option<usize> {
    head.as_u64()?.try_into().ok()
}

fn slice(body: &Bytes, at: &Head, bytes: usize) -> Option<Bytes> {
    Some(body.slice_ref(body.get(size(at)?..)?.get(..bytes)?))
}
