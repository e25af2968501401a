//! Processes that last from one step to the next, and answer each request with one message.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rollfarm_guest::wire::{self, Call, Event};
use rollfarm_proto::guest::spawn::Program;
use rollfarm_proto::guest::{Command, Exit, Spawn, request};
use rollfarm_proto::v1::Play;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::budget::seconds;
use super::start::Started;
use super::step::{CANCEL_PATIENCE, MAX_INLINE, Taken, exit_of};
use crate::pool::{Loss, Sandbox};

const LENGTH_BYTES: usize = 4;
/// The tail of what a process prints during one step.
const MAX_PRINTED: usize = 64 << 10;

#[derive(Default)]
pub struct Processes(HashMap<u32, Arc<Mutex<Process>>>);

#[derive(Default)]
enum Process {
    #[default]
    Unstarted,
    Running(Call),
    Ended(Result<Exit, Loss>),
}

/// One step's claim on a process.
pub struct Turn<'a> {
    started: &'a Started,
    process: Arc<Mutex<Process>>,
    play: Play,
    deadline: Instant,
}

impl Processes {
    pub fn turn<'a>(&mut self, started: &'a Started, play: Play, deadline: Instant) -> Turn<'a> {
        Turn { started, process: self.0.entry(play.process).or_default().clone(), play, deadline }
    }
}

impl Turn<'_> {
    pub async fn take(self, request: Bytes, stop: &CancellationToken) -> Taken {
        let Self { started, play: Play { process: number, argv, timeout_seconds }, .. } = self;
        let (sandbox, mut process) = (&started.sandbox, self.process.lock().await);
        if !argv.is_empty() {
            if matches!(*process, Process::Running(_)) {
                return Taken::cannot_run(format!("process {number} has already been started"));
            }
            let program = Some(Program::Command(Command { argv, terminal: None }));
            let spawn = Spawn { context: Some(started.stage.context()), bounds: None, program };
            let call = sandbox.call(request::Kind::Spawn(spawn));
            *process = call.map_or_else(|loss| Process::Ended(Err(loss)), Process::Running);
        }
        let call = match &mut *process {
            Process::Running(call) => call,
            Process::Ended(end) => return end.clone().into(),
            Process::Unstarted => {
                return Taken::cannot_run(format!("process {number} has not been started"));
            }
        };
        let began = Instant::now();
        let left = self.deadline.saturating_duration_since(began);
        let patience = seconds(timeout_seconds).map_or(left, |asked| asked.min(left));
        let most = Some(started.limits().output_bytes).filter(|&bytes| bytes > 0);
        let mut heard = Heard::new(most.map_or(MAX_INLINE, |bytes| bytes.min(MAX_INLINE)));
        let cut = exchange(sandbox, call, request, &mut heard, patience, stop).await;
        let reply = heard.reply().filter(|_| cut.is_none());
        if reply.is_none() {
            Box::pin(kill(sandbox, call, &mut heard)).await;
        }
        let mut taken = Taken::default();
        if let Some(end) = heard.end {
            *process = Process::Ended(end.clone());
            taken = end.into();
        }
        taken.stopped = cut == Some(Cut::Stopped);
        taken.observation.timed_out = cut == Some(Cut::TimedOut);
        taken.observation.duration_seconds = began.elapsed().as_secs_f64();
        taken.with_output(reply.unwrap_or_default(), heard.printed.freeze(), heard.too_long)
    }
}

#[derive(PartialEq)]
enum Cut {
    Stopped,
    TimedOut,
}

async fn exchange(
    sandbox: &Sandbox,
    Call { input, output }: &mut Call,
    request: Bytes,
    heard: &mut Heard,
    patience: Duration,
    stop: &CancellationToken,
) -> Option<Cut> {
    let mut message = BytesMut::with_capacity(LENGTH_BYTES + request.len());
    message.put_u32_le(request.len() as u32);
    message.put(request);
    let sending = async {
        // If the process takes no more, its output says what became of it.
        let _ = input.send(message.freeze()).await;
        pending().await
    };
    let hearing = async {
        while heard.end.is_none() && !heard.too_long && !heard.is_whole() {
            heard.take(sandbox, output.next().await).await;
        }
    };
    tokio::select! {
        biased;
        never = sending => never,
        () = stop.cancelled() => Some(Cut::Stopped),
        () = sleep(patience) => Some(Cut::TimedOut),
        () = hearing => None,
    }
}

async fn kill(sandbox: &Sandbox, call: &mut Call, heard: &mut Heard) {
    call.input.cancel();
    let draining = async {
        while heard.end.is_none() {
            heard.take(sandbox, call.output.next().await).await;
        }
    };
    if timeout(CANCEL_PATIENCE, draining).await.is_err() {
        heard.end = Some(Err(sandbox.give_up().await));
    }
}

/// What a process has said during one step.
struct Heard {
    /// With its length.
    message: BytesMut,
    most: u64,
    too_long: bool,
    printed: BytesMut,
    end: Option<Result<Exit, Loss>>,
}

impl Heard {
    fn new(most: u64) -> Self {
        let (message, printed) = Default::default();
        Self { message, most, too_long: false, printed, end: None }
    }

    fn length(&self) -> Option<usize> {
        self.message.first_chunk().map(|&length| u32::from_le_bytes(length) as usize)
    }

    fn is_whole(&self) -> bool {
        self.length().is_some_and(|length| self.message.len() >= LENGTH_BYTES + length)
    }

    fn reply(&mut self) -> Option<Bytes> {
        let length = self.length().filter(|_| self.is_whole() && !self.too_long)?;
        Some(self.message.split().freeze().slice(LENGTH_BYTES..LENGTH_BYTES + length))
    }

    async fn take(&mut self, sandbox: &Sandbox, event: Result<Event, wire::Error>) {
        match event {
            Ok(Event::Stdout(data)) if !self.too_long && !self.is_whole() => {
                self.message.put(data);
                self.too_long = self.length().is_some_and(|length| length as u64 > self.most);
            }
            Ok(Event::Stderr(data)) => {
                self.printed.put(data);
                self.printed.advance(self.printed.len().saturating_sub(MAX_PRINTED));
            }
            Ok(Event::Stdout(_) | Event::Started) => {}
            Ok(Event::Reply(reply)) => self.end = Some(exit_of(reply)),
            Err(error) => self.end = Some(Err(Box::pin(sandbox.blame(error)).await)),
        }
    }
}
