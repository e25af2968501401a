//! The guest's command line.

use std::env;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use crate::stream::Duplex;
use crate::{init, layer, slot, vm};

const USAGE: &str = "guest slot [--socket PATH] | dedicated | vm serial|vsock | warden | \
                     unpack-layer DIR | remove-tree DIR";

pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rollfarm guest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let path = || Path::new(&arguments[arguments.len() - 1]);
    match words[..] {
        ["slot"] => slot::run(take_stdio()?),
        ["slot", "--socket", _] => {
            let socket = UnixStream::connect(path()).context("connecting to the worker")?;
            slot::run(Duplex::Socket(socket.into()))
        }
        ["dedicated"] => init::run_dedicated(take_stdio()?),
        ["vm", "serial"] => vm::run(vm::Transport::Serial),
        ["vm", "vsock"] => vm::run(vm::Transport::Vsock),
        ["warden"] => vm::keep_monitor(),
        ["unpack-layer", _] => {
            println!("{}", layer::unpack(std::io::stdin().lock(), path())?);
            Ok(())
        }
        ["remove-tree", _] => Ok(layer::remove(path())?),
        _ => bail!("usage: {USAGE}"),
    }
}

/// Moves the stream off descriptors 0 and 1, so that no child inherits it.
fn take_stdio() -> Result<Duplex> {
    let reader = std::io::stdin().as_fd().try_clone_to_owned()?;
    let writer = std::io::stdout().as_fd().try_clone_to_owned()?;
    let (nothing, _): (OwnedFd, _) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
    nix::unistd::dup2_stdin(&nothing)?;
    nix::unistd::dup2_stdout(&nothing)?;
    Ok(Duplex::Pipes { reader, writer })
}
