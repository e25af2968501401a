//! What the rows of a file come from.

use std::io;

use bytes::Bytes;
use prost::Message;

use crate::record::play::{Episodes, Transitions};
use crate::record::row::{Entry, Row};

/// Many rows may stand behind one source. They are made one by one, as there is room for them.
pub enum Source {
    /// An encoded [`Entry`].
    Entry(Bytes),
    Transitions(Box<Transitions>),
    Episodes(Box<Episodes>),
}

impl Source {
    /// Gives each row with its size.
    pub(super) fn each_row<E: From<io::Error>>(
        &self,
        mut take: impl FnMut(Row, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut made = |row: Row| {
            let size = row.encoded_len();
            take(row, size)
        };
        match self {
            Self::Transitions(transitions) => transitions.rows().map(Row::Step).try_for_each(made),
            Self::Episodes(episodes) => episodes.rows().map(Row::Ended).try_for_each(made),
            Self::Entry(entry) => Entry::decode(entry.clone())
                .map_err(io::Error::other)?
                .row
                .map_or(Ok(()), &mut made),
        }
    }
}
