//! The worker that `rollfarm serve` runs. It is a process of its own, so that neither one's crash
//! takes the other with it.

use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::Server;
use crate::episodes::Farm;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// How long it has to clear away its slots before it is killed.
const STOP_WAIT: Duration = Duration::from_secs(60);

pub struct OwnWorker {
    farm: Arc<Farm>,
    command: Command,
    child: Option<Child>,
}

impl OwnWorker {
    pub fn new(server: &Server, url: &str) -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let mut command = Command::new(program);
        command.args(["worker", "--exit-with-farm", "--url", url]);
        if let Some(file) = &server.farm.config.file {
            command.env("ROLLFARM_CONFIG", file);
        }
        command.env("ROLLFARM_TOKEN", server.own_token.reveal());
        // In a group of its own, Ctrl-C does not stop it before the farm has ended its episodes.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        Ok(Self { farm: server.farm.clone(), command, child: None })
    }

    /// Returns once it has joined. A worker that cannot start even once is not tried again.
    pub async fn start(&mut self) -> anyhow::Result<()> {
        let child = self.child.insert(self.command.spawn().context("cannot start a worker")?);
        tokio::select! {
            () = self.farm.first_worker() => Ok(()),
            status = child.wait() => {
                bail!("the worker did not start ({}); `rollfarm doctor` may say why", status?)
            }
        }
    }

    /// Starts it again whenever it dies. Never returns.
    pub async fn keep_alive(&mut self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let since = Instant::now();
            if let Some(child) = &mut self.child {
                let status = child.wait().await.map_or_else(|e| e.to_string(), |s| s.to_string());
                tracing::warn!("the worker died ({status}); starting another");
                self.farm.lose_workers(|link| link.own);
            }
            let steady = since.elapsed() > LONGEST_PAUSE;
            pause = if steady { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            sleep(pause).await;
            let spawned = self.command.spawn();
            self.child =
                spawned.inspect_err(|e| tracing::error!("cannot start a worker: {e}")).ok();
        }
    }

    pub async fn stop(self) {
        let Some(mut child) = self.child else { return };
        // There is no id once it has been waited for, so this cannot reach another process.
        if let Some(pid) = child.id().and_then(|pid| pid.try_into().ok()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
        }
        if timeout(STOP_WAIT, child.wait()).await.is_err() {
            tracing::warn!("the worker did not stop in {STOP_WAIT:?}, and is killed");
            let _ = child.kill().await;
        }
    }
}
