//! Ctrl-C and SIGTERM: the first asks a command to wind up, and a second ends it at once.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::terminal;

/// A wrapper such as `timeout` or `uv run` passes on a signal that its whole group also gets.
/// Two this close together are one.
const ECHO: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Interrupt {
    pub stop: CancellationToken,
    exit_code: Arc<OnceLock<u8>>,
}

impl Interrupt {
    pub fn listen() -> anyhow::Result<Self> {
        let first = next_signal().context("cannot listen for Ctrl-C")?;
        let interrupt = Self::default();
        let Self { stop, exit_code } = interrupt.clone();
        tokio::spawn(async move {
            let _ = exit_code.set(first.await);
            stop.cancel();
            tokio::time::sleep(ECHO).await;
            if let Ok(second) = next_signal() {
                terminal::note("Stopping. Press Ctrl-C again to exit at once.");
                std::process::exit(second.await.into());
            }
        });
        Ok(interrupt)
    }

    /// 128 plus the signal, if one has come.
    pub fn exit_code(&self) -> Option<ExitCode> {
        self.exit_code.get().map(|&code| code.into())
    }
}

fn next_signal() -> std::io::Result<impl Future<Output = u8>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        }
    })
}
