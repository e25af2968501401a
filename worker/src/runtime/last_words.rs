//! Keeps the end of what a guest prints on stderr, to explain its death with.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::sync::CancellationToken;

const MAX_BYTES: usize = 2048;
/// How long stderr may lag behind the end of the guest's stream.
const MAX_LAG: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct LastWords {
    tail: Arc<Mutex<Vec<u8>>>,
    ended: CancellationToken,
}

impl LastWords {
    /// Reads `stderr` to its end in the background.
    pub fn of(mut stderr: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let words = Self::default();
        let writer = words.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 512];
            while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
                writer.push(&buffer[..count]);
            }
            writer.end();
        });
        words
    }

    pub fn push(&self, bytes: &[u8]) {
        tracing::debug!("guest: {:?}", String::from_utf8_lossy(bytes));
        let mut tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        tail.extend_from_slice(bytes);
        let excess = tail.len().saturating_sub(MAX_BYTES);
        tail.drain(..excess);
    }

    pub fn end(&self) {
        self.ended.cancel();
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// `event`, followed by whatever the guest said.
    pub async fn explain(&self, event: &str) -> String {
        let _ = tokio::time::timeout(MAX_LAG, self.ended()).await;
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        match String::from_utf8_lossy(&tail).trim() {
            "" => event.to_owned(),
            words => format!("{event}; its guest said {words:?}"),
        }
    }
}
