//! Reads the messages of a `Play` step, which episode.proto describes. Replies come from a sandbox,
//! so any part of one may be missing or made up.

mod json;
#[cfg(test)]
mod tests;
mod value;

use bytes::Bytes;

pub use self::json::Json;
pub use self::value::{Cell, Value};

const MAX_ENVS: u32 = 1 << 16;

/// The transitions of one round trip.
pub struct Round {
    request: Value,
    reply: Value,
    /// In the order in which they happened to each environment.
    pub transitions: Vec<Transition>,
}

#[derive(Clone, Copy)]
pub struct Transition {
    pub env: u32,
    /// `None` for a reset.
    pub result: Option<Stepped>,
    /// Its row in the request, and in its part of the reply.
    asked: usize,
    row: usize,
}

#[derive(Clone, Copy)]
pub struct Stepped {
    pub reward: f64,
    pub terminated: bool,
    pub truncated: bool,
}

impl Round {
    /// `None` if either message is malformed.
    pub fn read(request: &Bytes, reply: &Bytes) -> Option<Self> {
        let (request, reply) = (Value::read(request)?, Value::read(reply)?);
        let mut transitions = Vec::new();
        for (name, is_step) in [("steps", true), ("resets", false)] {
            let Some(part) = reply.get(name) else { continue };
            let (envs, at) = (request.get("env")?, part.get("at")?);
            let results = ["reward", "terminated", "truncated"].map(|name| part.get(name));
            for row in 0..at.rows().filter(|&rows| Some(rows) <= envs.rows())? {
                let asked = at.number(row)? as usize;
                let env = Some(envs.number(asked)? as u32).filter(|&env| env < MAX_ENVS)?;
                let result = match results.map(|column| column?.number(row)) {
                    _ if !is_step => None,
                    [Some(reward), Some(ended), Some(cut)] => {
                        Some(Stepped { reward, terminated: ended != 0.0, truncated: cut != 0.0 })
                    }
                    _ => return None,
                };
                transitions.push(Transition { env, result, asked, row });
            }
        }
        Some(Self { request, reply, transitions })
    }

    /// The exception that the request met.
    pub fn error(&self) -> Option<String> {
        self.reply.get("error").map(|error| error.text().unwrap_or_default().into_owned())
    }

    pub fn action(&self, of: &Transition) -> Option<Cell<'_>> {
        Some(Cell::Row(self.request.get("action")?, of.asked))
    }

    pub fn seed(&self, of: &Transition) -> Option<i64> {
        match self.request.get("seed")? {
            Value::List(seeds) if let Value::Integer(seed) = seeds.get(of.asked)? => Some(*seed),
            _ => None,
        }
    }

    /// What a reset was given: its `seed` and `options`, unless they are `None`.
    pub fn reset_arguments(&self, of: &Transition) -> Vec<(&'static str, Cell<'_>)> {
        let seed = match self.request.get("seed") {
            Some(Value::List(seeds)) => seeds.get(of.asked),
            _ => None,
        };
        let given = [("seed", seed), ("options", self.request.get("options"))].into_iter();
        let given = given.filter(|(_, value)| !matches!(value, Some(Value::Null)));
        given.filter_map(|(name, value)| Some((name, Cell::Whole(value?)))).collect()
    }

    pub fn observation(&self, of: &Transition) -> Option<Cell<'_>> {
        self.seen("observation", of)
    }

    pub fn info(&self, of: &Transition) -> Option<Cell<'_>> {
        self.seen("info", of)
    }

    fn seen(&self, name: &str, of: &Transition) -> Option<Cell<'_>> {
        let part = self.reply.get(if of.result.is_some() { "steps" } else { "resets" })?;
        let column = part.get(name).filter(|column| !matches!(column, Value::Null))?;
        Some(Cell::Row(column, of.row))
    }
}
