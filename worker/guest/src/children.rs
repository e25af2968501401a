//! Forks children and reaps them, orphans too, as the first process of a pid namespace must.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{ForkResult, Pid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::SetOnce;

pub const KILLED: i32 = 128 + Signal::SIGKILL as i32;

/// Runs `child` in a new process, which exits with what it returns.
///
/// The caller must have one thread: that holds for a sandbox's init always, and for a slot until
/// it has started its spawner.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: with one thread no lock is held by another, so the child may run any code.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => exit(child()),
    }
}

/// Exits without running what the parent has set to run at its own exit.
pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// A wait status as a shell would report it.
pub fn exit_code(status: i32) -> i32 {
    if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) }
}

#[derive(Clone)]
pub struct Child {
    pub pid: Pid,
    code: Rc<SetOnce<i32>>,
    is_ours: bool,
}

impl Child {
    /// One that can be signalled, but not waited for: it counts as killed from the start.
    pub fn of_another(pid: Pid) -> Self {
        Self { pid, code: Rc::new(SetOnce::new_with(Some(KILLED))), is_ours: false }
    }

    pub async fn wait(&self) -> i32 {
        *self.code.wait().await
    }

    pub fn has_exited(&self) -> bool {
        self.code.initialized()
    }

    /// Does nothing once the child is reaped, when its pid may be another's.
    pub fn signal(&self, signal: Signal) {
        if !(self.is_ours && self.has_exited()) {
            let _ = kill(self.pid, signal);
        }
    }
}

#[derive(Clone, Default)]
pub struct Children(Rc<RefCell<HashMap<Pid, Rc<SetOnce<i32>>>>>);

impl Children {
    /// Starts reaping. Call it before starting any thread, so that all of them block SIGCHLD.
    pub fn reap() -> io::Result<Self> {
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_block()?;
        let signals = SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        // SAFETY: a `SignalFd` owns its descriptor, and keeps the same one open until dropped.
        let signals = unsafe { AsyncFd::register_with_interest(signals, Interest::READABLE) }?;
        let children = Self::default();
        let table = children.clone();
        tokio::task::spawn_local(async move {
            while let Ok(mut ready) = signals.readable().await {
                ready.clear_ready();
                let _ = signals.get_ref().read_signal();
                table.collect();
            }
        });
        Ok(children)
    }

    fn collect(&self) {
        use rustix::process::{WaitOptions, wait};
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let pid = Pid::from_raw(pid.as_raw_nonzero().get());
            if let Some(code) = self.0.borrow_mut().remove(&pid) {
                let _ = code.set(exit_code(status.as_raw()));
            }
        }
    }

    /// Watches a child that was forked with no `await` since.
    pub fn watch(&self, pid: Pid) -> Child {
        let code = Rc::new(SetOnce::new());
        self.0.borrow_mut().insert(pid, code.clone());
        Child { pid, code, is_ours: true }
    }

    /// Watches a child that may have been reaped already, in which case it counts as killed.
    pub fn adopt(&self, pid: Pid) -> Child {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        match waitid(Id::Pid(pid), flags) {
            Err(Errno::ECHILD) => Child { is_ours: true, ..Child::of_another(pid) },
            _ => self.watch(pid),
        }
    }
}
