//! `local`: the guest as a child of the worker, with no daemon and no need for root.

mod scope;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::BoxFuture;
use rollfarm_guest::wire::Link;
use rollfarm_proto::guest::{self, setup::Place};
use rustix::fs::{MemfdFlags, SealFlags};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::last_words::LastWords;
use super::{Abilities, Greeting, Kind, Loss, Machine, Order, Runtime, Slot, Started, cgroup};
use crate::fault::Fault;

pub const KIND: Kind = Kind {
    name: "local",
    fallback: true,
    open: |machine| Box::pin(open(machine)),
    sweep: |home| Box::pin(cgroup::sweep(home)),
};

/// How long a guest has to clean up once its stream has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

struct Local {
    machine: Arc<Machine>,
    /// Sealed, so that nothing that reaches it through /proc can change what the next slot runs.
    guest: File,
    cgroups: Cgroups,
}

/// How a slot comes by a cgroup of its own.
enum Cgroups {
    Under(cgroup::Parent),
    FromSystemd,
    Lacking { why: String },
}

async fn open(machine: Arc<Machine>) -> anyhow::Result<Box<dyn Runtime>> {
    let guest = sealed_guest().context("cannot keep the guest in memory; see vm.memfd_noexec")?;
    let cgroups = match spawn_blocking(cgroup::Parent::find).await? {
        Ok(parent) => Cgroups::Under(parent),
        Err(_) if scope::is_available().await => Cgroups::FromSystemd,
        Err(error) => Cgroups::Lacking { why: format!("{error:#}") },
    };
    Ok(Box::new(Local { machine, guest, cgroups }))
}

fn sealed_guest() -> io::Result<File> {
    let create = |flags| rustix::fs::memfd_create("rollfarm-guest", flags);
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 do not know the flag, and do not need it.
    let mut file = File::from(create(flags | MemfdFlags::EXEC).or_else(|_| create(flags))?);
    file.write_all(crate::GUEST)?;
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    rustix::fs::fcntl_add_seals(&file, seals)?;
    Ok(file)
}

impl Runtime for Local {
    fn abilities(&self) -> Abilities {
        Abilities {
            sandboxes_per_slot: u32::MAX,
            reused: true,
            warm_interpreter: true,
            emulated: false,
        }
    }

    fn start_slot<'a>(&'a self, order: Order<'a>) -> BoxFuture<'a, Result<Started, Fault>> {
        Box::pin(async move {
            let started = self.start(order).await;
            started.map_err(|error| Fault::Slot(format!("cannot start a slot: {error:#}")))
        })
    }

    fn notes(&self) -> Vec<String> {
        match &self.cgroups {
            Cgroups::Under(_) => Vec::new(),
            Cgroups::FromSystemd => vec!["each slot is a scope of this user's systemd".into()],
            Cgroups::Lacking { why } => vec![format!(
                "the worker can make no cgroup ({why}); run it as root, in a systemd user session \
                 on cgroup v2, or as a service with Delegate=yes"
            )],
        }
    }

    fn remedy(&self) -> String {
        let sysctl = |name: &str| {
            let value = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
            value.ok()?.trim().parse().ok()
        };
        remedy(nix::unistd::geteuid().is_root(), sysctl).into()
    }
}

fn remedy(root: bool, sysctl: impl Fn(&str) -> Option<u64>) -> &'static str {
    if sysctl("user.max_user_namespaces") == Some(0) {
        "User namespaces are switched off; set the sysctl user.max_user_namespaces to 65536"
    } else if root {
        "It needs Linux 5.15 or later and CAP_SYS_ADMIN; in a container, that means --privileged"
    } else if sysctl("kernel.apparmor_restrict_unprivileged_userns") == Some(1) {
        "AppArmor keeps ordinary users from using user namespaces, as Ubuntu does since 24.04. \
         Allow them for rollfarm alone with the profile configs/rollfarm-local.apparmor from its \
         source, or for everyone with `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    } else if sysctl("kernel.unprivileged_userns_clone") == Some(0) {
        "Ordinary users may not make user namespaces; set the sysctl \
         kernel.unprivileged_userns_clone to 1, or run the worker as root"
    } else {
        "It needs Linux 5.15 or later, and user namespaces, which a container usually forbids"
    }
}

impl Local {
    async fn start(&self, order: Order<'_>) -> anyhow::Result<Started> {
        let setup = self.setup(&order)?;
        fs::create_dir(&setup.stage)?;
        fs::create_dir(&setup.scratch)?;

        // The guest exits when the last copy of our end closes, and so with the worker. A
        // parent-death signal would come when the thread that started it ends.
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (reader, writer) = tokio::net::UnixStream::from_std(ours)?.into_split();
        let mut child = self.spawn(theirs.into()).context("cannot run the guest")?;
        let pid = child.id().context("the guest has exited")?;
        let words = LastWords::of(child.stderr.take().context("the guest has no stderr")?);
        let slot = LocalSlot { child: Mutex::new(child), words, dir: order.dir.into() };

        if let Cgroups::Under(parent) = &self.cgroups {
            let (parent, dir) = (parent.clone(), slot.dir.clone());
            if let Err(error) = spawn_blocking(move || parent.make(&dir)?.add(pid)).await? {
                drop((reader, writer));
                return slot.stop().await.and(Err(error));
            }
        }
        Ok(Started {
            link: Link::new(reader, writer),
            greeting: Greeting::Setup(setup),
            slot: Box::new(slot),
        })
    }

    fn setup(&self, order: &Order) -> anyhow::Result<guest::Setup> {
        let text = |path: &Path| {
            let text = path.to_str().with_context(|| format!("{path:?} is not UTF-8"))?;
            anyhow::Ok(text.to_owned())
        };
        let folders = self.machine.folders.iter();
        let folders = folders.map(|(name, path)| Ok((name.clone(), text(path)?)));
        Ok(guest::Setup {
            place: Place::Host.into(),
            stage: text(&order.dir.join("stage"))?,
            layers: text(&self.machine.store.layers_dir().canonicalize()?)?,
            scratch: text(&order.dir.join("scratch"))?,
            folders: folders.collect::<anyhow::Result<_>>()?,
            id_base: order.id_base,
            cgroups: !matches!(self.cgroups, Cgroups::Lacking { .. }),
            ..guest::Setup::default()
        })
    }

    fn spawn(&self, stream: OwnedFd) -> io::Result<Child> {
        let fd = self.guest.as_raw_fd();
        let mut command = match self.cgroups {
            Cgroups::FromSystemd => {
                scope::command(&format!("/proc/{}/fd/{fd}", std::process::id()))
            }
            _ => {
                let mut command = Command::new(format!("/proc/self/fd/{fd}"));
                command.arg0("rollfarm-guest").env_clear();
                command
            }
        };
        command.arg("slot").current_dir("/").kill_on_drop(true);
        command.stdin(stream.try_clone()?).stdout(stream).stderr(Stdio::piped());
        // In a session of its own, it has no terminal and does not get the terminal's Ctrl-C.
        // SAFETY: `setsid` is async-signal-safe, and nothing else runs between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        command.spawn()
    }
}

struct LocalSlot {
    child: Mutex<Child>,
    words: LastWords,
    dir: PathBuf,
}

impl Slot for LocalSlot {
    fn post_mortem<'a>(&'a self, reason: &'a str) -> BoxFuture<'a, Loss> {
        Box::pin(async move {
            Loss::slot(self.words.explain(&format!("the slot is gone ({reason})")).await)
        })
    }

    fn stop(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            let mut child = self.child.lock().await;
            if tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await.is_err() {
                let _ = child.start_kill();
            }
            cgroup::remove(&self.dir).await
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ubuntus_restriction_is_explained_to_those_it_applies_to() {
        let restriction = "kernel.apparmor_restrict_unprivileged_userns";
        let ubuntu = |name: &str| (name == restriction).then_some(1);
        assert!(remedy(false, ubuntu).contains(restriction));
        assert!(!remedy(true, ubuntu).contains(restriction));
        assert!(!remedy(false, |_| None).contains(restriction));
    }
}
