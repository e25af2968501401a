//! The lasting shell.
//!
//! A command is a file that the shell sources, with nothing on its stdin and with pipes of its own
//! for output, so neither its text nor what it prints can be mistaken for our part of the talk. The
//! shell is an interactive one, which survives syntax errors and can be interrupted. If it dies all
//! the same, the next command starts another from the state that it last wrote down.

mod desk;
mod session;
mod state;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use nix::unistd::Pid;
use rollfarm_proto::guest::{self, Context, Exit};
use tokio::sync::{Mutex, SetOnce};

use self::desk::Desk;
use self::session::Session;
use self::state::State;
use super::capture::capture;
use super::family::{Family, Head};
use super::spawn::not_started;
use super::watch::{Stop, must_stop};
use super::{Init, Launch};
use crate::children::KILLED;
use crate::wire::MAX_SHELL_STATE;
use crate::wire::frame::Kind;
use crate::wire::serve::Sink;

#[derive(Default)]
pub struct Shell {
    /// Commands take turns, in order.
    session: Mutex<Option<Session>>,
    desk: RefCell<Option<Rc<Desk>>>,
    state: RefCell<State>,
}

impl Shell {
    pub async fn run(&self, init: &Init, request: guest::Shell, sink: &Sink) -> Exit {
        let mut turn = tokio::select! {
            biased;
            () = sink.cancelled() => return init.limits.start().exit(KILLED),
            turn = self.session.lock() => turn,
        };
        // A shell that is unfit to begin the command makes way for a new one.
        let exit = match self.attempt(init, &mut turn, &request, sink).await {
            Err(_) => self.attempt(init, &mut turn, &request, sink).await,
            exit => exit,
        };
        if let Some(session) = turn.as_mut().filter(|session| session.is_alive())
            && state::may_define(&request.command)
        {
            let written = session.take_stock().await;
            self.state.borrow_mut().update(&written);
        }
        exit.unwrap_or_else(|exit| exit)
    }

    /// The error says that the command never began.
    async fn attempt(
        &self,
        init: &Init,
        turn: &mut Option<Session>,
        request: &guest::Shell,
        sink: &Sink,
    ) -> Result<Exit, Exit> {
        let span = init.limits.start();
        let context = request.context.clone().unwrap_or_default();
        let mut prepare = async || {
            let session = match turn.take().filter(Session::is_alive) {
                Some(session) => session,
                None => self.start(init, &context).await?,
            };
            let outputs = session.desk.lay_out(&request.command);
            if outputs.is_err() {
                session.kill().await;
            }
            io::Result::Ok((outputs?, session))
        };
        // The policy may have spoilt the desk. A new shell gets a new one.
        let prepared = match prepare().await {
            Err(_) => prepare().await,
            prepared => prepared,
        };
        let ([stdout, stderr], session) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Ok(not_started(span, error, sink).await),
        };
        let session = turn.insert(session);

        let bounds = request.bounds.unwrap_or_default();
        let family = Family::new(init, init.tags.next(), Head::Shell(session.process.pid));
        let finished = SetOnce::new();
        let supervise = async {
            let ended = tokio::select! {
                biased;
                code = session.run(family.tag) => (code, None),
                stop = must_stop(&bounds, &family, sink) => (Some(KILLED), Some(stop)),
            };
            if ended.1.is_some() {
                session.interrupt(&family).await;
            }
            let _ = finished.set(());
            ended
        };
        let ((code, stop), cut_stdout, cut_stderr) = tokio::join!(
            supervise,
            capture(stdout, Kind::Stdout, bounds.output_bytes, sink, &finished),
            capture(stderr, Kind::Stderr, bounds.output_bytes, sink, &finished),
        );
        let exit = Exit {
            timed_out: stop == Some(Stop::TimedOut),
            output_truncated: cut_stdout || cut_stderr,
            ..span.exit(code.unwrap_or(KILLED))
        };
        if code.is_some() { Ok(exit) } else { Err(exit) }
    }

    async fn start(&self, init: &Init, context: &Context) -> io::Result<Session> {
        self.collect_state();
        // First, or its removal could take a new desk that has been given the same path.
        self.desk.take();
        let launch = Launch::prepare(init, context.clone())?;
        let desk = Rc::new(Desk::new(&launch.identity)?);
        self.desk.replace(Some(desk.clone()));
        let state = self.state.borrow().restoring(launch.env.keys());
        let start = |profile, state| Session::start(init, &launch, desk.clone(), profile, state);
        // The policy can write start-up files, or leave a state, that no shell gets through.
        match start(true, &state).await {
            Err(_) => match start(false, &state).await {
                Err(_) => start(false, &[]).await,
                started => started,
            },
            started => started,
        }
    }

    /// The shell's process, if it is waiting for a command.
    pub fn waiting(&self) -> Option<Pid> {
        Some(self.session.try_lock().ok()?.as_ref()?.process.pid)
    }

    /// Takes in what the shell last wrote down, and returns that.
    fn collect_state(&self) -> Vec<u8> {
        let written = self.desk.borrow().as_ref().map_or(Vec::new(), |desk| desk.read_state());
        self.state.borrow_mut().update(&written);
        written
    }

    pub async fn save(&self) -> Bytes {
        if let Ok(mut turn) = self.session.try_lock()
            && let Some(session) = turn.as_mut().filter(|session| session.is_alive())
        {
            // The exported variables are then safe even if there is no room for the rest.
            self.collect_state();
            session.write_down().await;
        }
        match self.collect_state() {
            // The worker refuses it for its size, where an older state would pass unnoticed.
            written if written.len() > MAX_SHELL_STATE => written.into(),
            _ => self.state.borrow().to_bytes(),
        }
    }

    pub fn restore(&self, state: Bytes) {
        self.state.replace(State::from_bytes(&state));
    }
}
