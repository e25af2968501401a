//! Writes values as JSON. As in Python, a float that is not finite is `NaN` or `Infinity`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::value::{Cell, Dtype, Number, Value};

/// How much longer than its messages the JSON of a round trip may be. A column repeats its keys in
/// each row and arrays may overlap, so a small reply could otherwise stand for any amount.
const MAX_GROWTH: usize = 64;
const MIN_ROOM: usize = 1 << 20;
const MAX_VALUE_BYTES: usize = 256 << 20;

/// Each method gives `None` for a row that the column lacks, or once there is no room left.
pub struct Json {
    text: Vec<u8>,
    room: usize,
    /// An array of more numbers is written as `{"dtype", "shape", "base64"}`.
    max_numbers: usize,
}

impl Json {
    pub fn new(message_bytes: usize, max_numbers: usize) -> Self {
        Self { text: Vec::new(), room: MIN_ROOM + MAX_GROWTH * message_bytes, max_numbers }
    }

    pub fn of(&mut self, cell: Cell) -> Option<&[u8]> {
        self.written(|json| json.cell(cell))
    }

    pub fn object(&mut self, fields: &[(&str, Cell)]) -> Option<&[u8]> {
        self.written(|json| {
            json.between(b"{}", fields, |json, &(name, cell)| {
                json.plain(name)?;
                json.put(b":")?;
                json.cell(cell)
            })
        })
    }

    fn written(&mut self, write: impl FnOnce(&mut Self) -> Option<()>) -> Option<&[u8]> {
        self.text.clear();
        let done = write(self);
        self.room = self.room.saturating_sub(self.text.len());
        done.map(|()| &self.text[..])
    }

    fn cell(&mut self, cell: Cell) -> Option<()> {
        let (value, row) = match cell {
            Cell::Whole(value) => (value, None),
            Cell::Row(column, row) => (column, Some(row)),
        };
        let part = |value| row.map_or(Cell::Whole(value), |row| Cell::Row(value, row));
        match (value, row) {
            (Value::Dict(pairs), _) => self.between(b"{}", pairs, |json, (key, value)| {
                json.key(key)?;
                json.cell(part(value))
            }),
            (Value::Tuple(items), _) | (Value::List(items), None) => {
                self.between(b"[]", items, |json, item| json.cell(part(item)))
            }
            (Value::List(items), Some(row)) => self.cell(Cell::Whole(items.get(row)?)),
            (Value::Array(array), Some(row)) => {
                let (&rows, shape) = array.shape.split_first().filter(|(rows, _)| row < **rows)?;
                let size = array.data.len() / rows;
                self.array(array.dtype, shape, &array.data[row * size..][..size])
            }
            (_, Some(_)) => None,
            (Value::Array(array), _) => self.array(array.dtype, &array.shape, &array.data),
            (Value::Null, _) => self.put(b"null"),
            (Value::Bool(value), _) => self.plain(value),
            (Value::Integer(value), _) => self.plain(value),
            (Value::Float(value), _) => self.number(Number::Double(*value)),
            (Value::Text(_), _) => self.plain(value.text()?),
            (Value::Json(text), _) => self.put(text.as_bytes()),
            (Value::Bytes(data), _) => {
                self.put(br#"{"base64":"#)?;
                self.plain(BASE64_STANDARD.encode(data))?;
                self.put(b"}")
            }
        }
    }

    /// One that is not text becomes the text of its JSON.
    fn key(&mut self, key: &Value) -> Option<()> {
        let start = self.text.len();
        self.cell(Cell::Whole(key))?;
        if !matches!(key, Value::Text(_)) {
            let written = self.text.split_off(start);
            self.plain(String::from_utf8_lossy(&written))?;
        }
        self.put(b":")
    }

    fn array(&mut self, dtype: Dtype, shape: &[usize], data: &[u8]) -> Option<()> {
        if data.len() / dtype.size > self.max_numbers {
            let (name, data) = (dtype.name, BASE64_STANDARD.encode(data));
            return self
                .plain(serde_json::json!({ "dtype": name, "shape": shape, "base64": data }));
        }
        let Some((&rows, shape)) = shape.split_first() else {
            return self.number((dtype.read)(data));
        };
        let size = data.len().checked_div(rows).unwrap_or(0);
        self.between(b"[]", 0..rows, |json, row| {
            json.array(dtype, shape, &data[row * size..][..size])
        })
    }

    fn number(&mut self, number: Number) -> Option<()> {
        match number {
            Number::Bool(value) => self.plain(value),
            Number::Signed(value) => self.plain(value),
            Number::Unsigned(value) => self.plain(value),
            Number::Single(value) if value.is_finite() => self.plain(value),
            Number::Single(value) => self.number(Number::Double(value.into())),
            Number::Double(value) if value.is_finite() => self.plain(value),
            Number::Double(f64::INFINITY) => self.put(b"Infinity"),
            Number::Double(f64::NEG_INFINITY) => self.put(b"-Infinity"),
            Number::Double(_) => self.put(b"NaN"),
        }
    }

    fn between<T>(
        &mut self,
        &[open, close]: &[u8; 2],
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> Option<()>,
    ) -> Option<()> {
        self.text.push(open);
        for (nth, item) in items.into_iter().enumerate() {
            if nth > 0 {
                self.text.push(b',');
            }
            write(self, item)?;
        }
        self.put(&[close])
    }

    fn plain(&mut self, value: impl Serialize) -> Option<()> {
        serde_json::to_writer(&mut self.text, &value).ok()?;
        self.put(b"")
    }

    fn put(&mut self, text: &[u8]) -> Option<()> {
        self.text.extend_from_slice(text);
        (self.text.len() <= self.room.min(MAX_VALUE_BYTES)).then_some(())
    }
}
