//! Passes a command's output on, keeping its head and tail if there is too much.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bytes::Bytes;
use tokio::io::Interest;
use tokio::sync::SetOnce;

use crate::stream::Stream;
use crate::wire::frame::{Kind, MAX_CHUNK};
use crate::wire::serve::Sink;

/// The most that a pipe can hold. Anything beyond it was written after the command ended.
const MAX_LEFTOVER: usize = 1 << 20;

fn read(fd: BorrowedFd<'_>) -> io::Result<Bytes> {
    // On the stack, every page of it would be touched, and each idle sandbox would keep them.
    let mut buffer = Vec::with_capacity(MAX_CHUNK);
    rustix::io::read(fd, rustix::buffer::spare_capacity(&mut buffer))?;
    Ok(Bytes::copy_from_slice(&buffer))
}

/// Sends what `stream` yields until it ends or `finished` is set, and says whether any was cut out.
/// `limit` is 0 for none.
pub async fn capture(
    stream: Stream,
    kind: Kind,
    limit: u64,
    sink: &Sink,
    finished: &SetOnce<()>,
) -> bool {
    let mut window = Window::new(limit);
    let mut leftover = MAX_LEFTOVER;
    let still_open = loop {
        let chunk = tokio::select! {
            biased;
            _ = finished.wait() => read(stream.as_fd()).inspect(|chunk| {
                leftover = leftover.saturating_sub(chunk.len());
            }),
            chunk = stream.when(Interest::READABLE, read) => chunk,
        };
        match chunk {
            Ok(chunk) if !chunk.is_empty() => {
                let head = window.take(chunk);
                if !head.is_empty() {
                    let _ = sink.send(kind, head).await;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break true,
            // A terminal ends with an error, and a pipe with nothing.
            _ => break false,
        }
        if leftover == 0 {
            break true;
        }
    };
    if still_open {
        // A background job has the other end, and would die of writing to a closed pipe.
        tokio::task::spawn_local(async move {
            while stream.when(Interest::READABLE, read).await.is_ok_and(|chunk| !chunk.is_empty()) {
            }
        });
    }
    if !window.tail.is_empty() {
        let _ = sink.send(kind, Vec::from(window.tail).into()).await;
    }
    window.truncated
}

struct Window {
    head_left: usize,
    tail: VecDeque<u8>,
    tail_size: usize,
    truncated: bool,
}

impl Window {
    fn new(limit: u64) -> Self {
        let limit = usize::try_from(limit).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        Self {
            head_left: limit - limit / 2,
            tail: VecDeque::new(),
            tail_size: limit / 2,
            truncated: false,
        }
    }

    /// Returns the part of a chunk that belongs to the head, and keeps the rest for the tail.
    fn take(&mut self, mut chunk: Bytes) -> Bytes {
        let head = chunk.split_to(chunk.len().min(self.head_left));
        self.head_left -= head.len();
        let excess = (self.tail.len() + chunk.len()).saturating_sub(self.tail_size);
        let dropped = self.tail.drain(..excess.min(self.tail.len())).len();
        self.tail.extend(&chunk[excess - dropped..]);
        self.truncated |= excess > 0;
        head
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn head_and_tail_do_not_depend_on_how_the_output_arrives() {
        let text = b"abcdefghijklmnopqrstuvwxyz";
        let cases =
            [(0, &text[..], false), (26, text, false), (7, b"abcdxyz", true), (1, b"a", true)];
        for (limit, expected, truncated) in cases {
            for size in 1..=text.len() {
                let mut window = Window::new(limit);
                let mut kept: Vec<u8> = text
                    .chunks(size)
                    .flat_map(|chunk| window.take(Bytes::copy_from_slice(chunk)))
                    .collect();
                kept.extend(&window.tail);
                assert_eq!(
                    (&kept[..], window.truncated),
                    (expected, truncated),
                    "{limit} by {size}"
                );
            }
        }
    }
}
