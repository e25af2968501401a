//! Runs a monitor as a user of its own, in a cgroup and in namespaces of its own, under a root that
//! holds only what it needs. The guest program's `warden` does the confining.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rollfarm_guest::vm::encode;
use rollfarm_proto::vm as proto;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::SetOnce;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::blocking;
use super::program::Program;
use crate::runtime::cgroup::{self, Caps, Enclosure};
use crate::runtime::last_words::LastWords;
use crate::state::Home;

/// Where the root lies in a machine's folder. Firecracker's jailer wants it to end like this.
const ROOT: &str = "root";
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// What all of a worker's jails have in common.
#[derive(Clone)]
pub struct Jailer {
    warden: PathBuf,
    cgroups: Result<cgroup::Parent, String>,
}

/// What to run, and what it may see.
#[derive(Default)]
pub struct Sentence {
    pub jail: proto::Jail,
    /// The folder above the root, from the machine's folder.
    pub above_root: PathBuf,
}

/// Dropping it kills the monitor.
pub struct Jail {
    /// The machine's console.
    pub stdout: LastWords,
    pub stderr: LastWords,
    pub enclosure: Option<Enclosure>,
    dir: PathBuf,
    status: Arc<SetOnce<Option<ExitStatus>>>,
    release: CancellationToken,
    _release_when_dropped: DropGuard,
}

pub fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Makes a file a monitor's own.
pub fn give(path: &Path, id: u32) -> std::io::Result<()> {
    if is_root() { chown(path, Some(id), Some(id)) } else { Ok(()) }
}

impl Sentence {
    pub fn bind(&mut self, source: &Path, target: &str, writable: bool) {
        self.jail.binds.push(proto::Bind { source: text(source), target: target.into(), writable });
    }

    /// Shows the program's libraries where it would find them on the host.
    pub fn bind_libraries(&mut self, program: &Program) {
        program.libraries.iter().for_each(|path| self.bind(path, &text(path), false));
        let folders: BTreeSet<_> = program.libraries.iter().filter_map(|p| p.parent()).collect();
        let folders: Vec<_> = folders.into_iter().map(text).collect();
        self.jail.env.insert("LD_LIBRARY_PATH".into(), folders.join(":"));
    }
}

impl Jailer {
    /// Blocks.
    pub fn new(home: &Home) -> anyhow::Result<Self> {
        let cgroups = cgroup::Parent::find().map_err(|error| format!("{error:#}"));
        Ok(Self { warden: home.guest_file()?, cgroups })
    }

    pub fn notes(&self) -> Vec<String> {
        let user = (!is_root()).then(|| {
            "monitors run as the worker's user; run it as root to give each a user of its own"
                .into()
        });
        let cgroups = self.cgroups.as_ref().err().map(|why| {
            format!("monitors have no cgroup ({why}); run the worker as root, or with Delegate=yes")
        });
        user.into_iter().chain(cgroups).collect()
    }

    /// After a failure, the cgroup that `dir` records may still have to be removed.
    pub async fn start(&self, dir: &Path, sentence: Sentence, caps: Caps) -> anyhow::Result<Jail> {
        let Sentence { mut jail, above_root } = sentence;
        let root = dir.join(above_root).join(ROOT);
        fs::create_dir_all(&root)?;
        jail.root = text(&root);

        let (mut command, cgroups) = (Command::new(&self.warden), self.cgroups.clone());
        command.arg0("rollfarm-warden").arg("warden").env_clear().current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a session of its own, it has no terminal and does not get the terminal's Ctrl-C.
        // SAFETY: `setsid` is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let owner = dir.to_owned();
        let (mut warden, enclosure) = blocking(move || {
            let enclosure = cgroups.ok().map(|parent| parent.make(&owner)).transpose()?;
            if let Some(enclosure) = &enclosure {
                enclosure.limit(&caps)?;
                enclosure.receive(&mut command)?;
            }
            Ok((command.spawn().context("cannot run the warden")?, enclosure))
        })
        .await?;

        let pipes = warden.stdin.take().zip(warden.stdout.take()).zip(warden.stderr.take());
        let ((mut lifeline, stdout), stderr) = pipes.context("the warden has no pipes")?;
        let (status, release) = (Arc::new(SetOnce::new()), CancellationToken::new());
        let (ended, released) = (status.clone(), release.clone());
        tokio::spawn(async move {
            // A warden that is gone already says why on stderr.
            let _ = lifeline.write_all(&encode(&jail)).await;
            released.run_until_cancelled(warden.wait()).await;
            drop(lifeline);
            let _ = ended.set(warden.wait().await.ok());
        });
        Ok(Jail {
            stdout: LastWords::of(stdout),
            stderr: LastWords::of(stderr),
            enclosure,
            dir: dir.into(),
            status,
            _release_when_dropped: release.clone().drop_guard(),
            release,
        })
    }
}

impl Jail {
    /// Waits for the monitor to end. As in a shell, a killed one has 128 plus the signal.
    pub async fn exit_code(&self) -> i32 {
        let status = self.status.wait().await;
        status.and_then(|s| s.code().or(s.signal().map(|signal| 128 + signal))).unwrap_or(1)
    }

    pub async fn stop(&self) -> anyhow::Result<()> {
        self.release.cancel();
        // If the warden itself is stuck, removing the cgroup kills it.
        let _ = tokio::time::timeout(STOP_TIMEOUT, self.exit_code()).await;
        cgroup::remove(&self.dir).await
    }
}
