//! Programs on pseudo-terminals, which last from one step to the next.
//!
//! Output that nobody has read waits in its call's window. When that is full the program blocks, as
//! on a real terminal, so nothing is lost and an unwatched terminal costs no CPU.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use rollfarm_guest::wire::{self, Call, Event};
use rollfarm_proto::guest::{Exit, request};
use rollfarm_proto::v1::UseTerminal;
use tokio::sync::Mutex;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::budget::seconds;
use super::step::{CANCEL_PATIENCE, Taken, exit_of};
use crate::pool::{Loss, Sandbox};

/// Terminals of one episode whose programs have not been seen to end.
const MAX_OPEN: usize = 16;
/// The least time that a program gets to take what is typed.
const TYPING_PATIENCE: Duration = Duration::from_secs(5);
/// The most that one step returns, whatever the task's limit.
const MAX_SHOWN: u64 = 8 << 20;

#[derive(Default)]
pub struct Terminals(Vec<Arc<Terminal>>);

impl Terminals {
    pub fn start(&mut self, sandbox: &Sandbox, request: request::Kind) -> Taken {
        if self.0.iter().filter(|terminal| terminal.open.load(Relaxed)).count() >= MAX_OPEN {
            return Taken::cannot_run(format!("{MAX_OPEN} terminals are open; close one"));
        }
        let call = match sandbox.call(request) {
            Ok(call) => call,
            Err(loss) => return Err(loss).into(),
        };
        let program = Mutex::new(Program::Running { call, unread: Bytes::new() });
        self.0.push(Arc::new(Terminal { open: AtomicBool::new(true), program }));
        let mut taken = Taken::default();
        taken.observation.terminal = self.0.len() as u32;
        taken
    }

    pub fn get(&self, id: u32) -> Option<Arc<Terminal>> {
        self.0.get(id.checked_sub(1)? as usize).cloned()
    }
}

pub struct Terminal {
    open: AtomicBool,
    /// Steps on one terminal take turns.
    program: Mutex<Program>,
}

enum Program {
    Running { call: Call, unread: Bytes },
    Ended(Result<Exit, Loss>),
}

impl Terminal {
    pub async fn use_once(
        &self,
        sandbox: &Sandbox,
        action: UseTerminal,
        keys: Bytes,
        output_bytes: u64,
        stop: &CancellationToken,
    ) -> Taken {
        let mut program = self.program.lock().await;
        let began = Instant::now();
        let most = if output_bytes == 0 { MAX_SHOWN } else { output_bytes.min(MAX_SHOWN) };
        let mut screen = Screen::new(action.until.clone(), most as usize);
        let (mut stopped, mut typed) = (false, true);
        match &mut *program {
            Program::Ended(end) => screen.end = Some(end.clone()),
            Program::Running { call, unread } => {
                screen.show(std::mem::take(unread));
                let talked =
                    stop.run_until_cancelled(talk(sandbox, call, &action, keys, &mut screen));
                (stopped, typed) = talked.await.map_or((true, true), |typed| (false, typed));
                if action.close {
                    close(sandbox, call, &mut screen).await;
                }
                *unread = screen.take_overflow();
            }
        }
        let mut taken = Taken::default();
        if let Some(end) = screen.end {
            self.open.store(false, Relaxed);
            *program = Program::Ended(end.clone());
            taken = end.into();
        }
        taken.stopped = stopped;
        taken.observation.terminal = action.terminal;
        taken.observation.timed_out = !typed || (!screen.found && !action.until.is_empty());
        taken.observation.duration_seconds = began.elapsed().as_secs_f64();
        taken.with_output(screen.shown.freeze(), Bytes::new(), screen.truncated)
    }
}

/// Types and waits for output, and says whether all of the keys were taken.
async fn talk(
    sandbox: &Sandbox,
    Call { input, output }: &mut Call,
    action: &UseTerminal,
    keys: Bytes,
    screen: &mut Screen,
) -> bool {
    let wait = seconds(action.wait_seconds).unwrap_or_default();
    let mut typing = pin!(timeout(wait.max(TYPING_PATIENCE), input.send(keys)));
    let mut waiting = pin!(sleep(wait));
    let (mut typed, mut waited) = (None, wait.is_zero());
    while screen.end.is_none() && (typed.is_none() || !(waited || screen.found)) {
        tokio::select! {
            biased;
            done = &mut typing, if typed.is_none() => typed = Some(done.is_ok()),
            () = &mut waiting, if !waited => waited = true,
            event = output.next() => screen.take(sandbox, event).await,
        }
    }
    while screen.end.is_none()
        && screen.shown.len() < screen.most
        && let Some(event) = unconstrained(output.next()).now_or_never()
    {
        screen.take(sandbox, event).await;
    }
    typed != Some(false)
}

async fn close(sandbox: &Sandbox, call: &mut Call, screen: &mut Screen) {
    call.input.cancel();
    let draining = async {
        while screen.end.is_none() {
            screen.take(sandbox, call.output.next().await).await;
        }
    };
    if timeout(CANCEL_PATIENCE, draining).await.is_err() {
        screen.end = Some(Err(sandbox.give_up().await));
    }
}

/// What one step has seen.
struct Screen {
    shown: BytesMut,
    most: usize,
    until: Bytes,
    /// `until` has been shown. If it is empty, anything has.
    found: bool,
    truncated: bool,
    end: Option<Result<Exit, Loss>>,
}

impl Screen {
    fn new(until: Bytes, most: usize) -> Self {
        Self { shown: BytesMut::new(), most, until, found: false, truncated: false, end: None }
    }

    async fn take(&mut self, sandbox: &Sandbox, event: Result<Event, wire::Error>) {
        match event {
            Ok(Event::Stdout(data) | Event::Stderr(data)) => self.show(data),
            Ok(Event::Started) => {}
            Ok(Event::Reply(reply)) => self.end = Some(exit_of(reply)),
            Err(error) => self.end = Some(Err(sandbox.blame(error).await)),
        }
    }

    /// Holds at most one chunk more than `most`.
    fn show(&mut self, data: Bytes) {
        if data.is_empty() {
            return;
        }
        self.drop_oldest();
        let from = self.shown.len().saturating_sub(self.until.len());
        self.shown.extend_from_slice(&data);
        self.found = self.found
            || self.until.is_empty()
            || self.shown[from..].windows(self.until.len()).any(|window| window == self.until);
    }

    fn drop_oldest(&mut self) {
        let excess = self.shown.len().saturating_sub(self.most);
        self.shown.advance(excess);
        self.truncated |= excess > 0;
    }

    /// Cuts what is shown to size, and returns what can wait for the next step.
    fn take_overflow(&mut self) -> Bytes {
        if self.end.is_some() || !self.until.is_empty() {
            self.drop_oldest();
        }
        self.shown.split_off(self.most.min(self.shown.len())).freeze()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awaited_text_is_found_across_chunks() {
        let mut screen = Screen::new(">>> ".into(), 100);
        let found = ["a>", ">", "> b"].map(|chunk| {
            screen.show(chunk.into());
            screen.found
        });
        assert_eq!(found, [false, false, true]);
    }

    #[test]
    fn a_wait_for_text_keeps_the_newest_output_and_a_plain_read_loses_none() {
        for (until, shown, left) in [("f", "cdef", ""), ("", "abcd", "ef")] {
            let mut screen = Screen::new(until.into(), 4);
            screen.show("abc".into());
            screen.show("def".into());
            assert_eq!(screen.take_overflow(), left);
            assert_eq!((&screen.shown[..], screen.truncated), (shown.as_bytes(), left.is_empty()));
        }
    }
}
