//! One running machine: its monitor, its ports, and the verdict on its death.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow, bail};
use rollfarm_guest::vm::{NO_DISK_BYTES, Port, SEED_BYTES, encode};
use rollfarm_guest::wire::Link;
use rollfarm_proto::vm::{Order, order};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::cache::Entry;
use super::jail::{self, Jail, Jailer};
use super::monitor::{Launch, Monitor, PORT_SOCKETS, Remote, Shape, file};
use super::share;
use crate::runtime::Loss;
use crate::runtime::cgroup::{self, Caps};
use crate::state;

/// What a monitor may use beyond its machine's memory and processors.
const MONITOR_MEMORY: u64 = 384 << 20;
const MONITOR_THREADS: u32 = 32;
const MONITOR_CPUS: f64 = 1.0;
/// A machine's clock lags by the time that setting it took, so a slow try is repeated.
const MAX_CLOCK_LAG: Duration = Duration::from_millis(3);
const CLOCK_TRIES: usize = 4;
/// How long a monitor may take to be seen to exit, once its machine's stream has ended.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);
/// Firecracker catches the signal, and exits with a code of its own.
const KILLED_BY_SECCOMP: [i32; 2] = [128 + libc::SIGSYS, 148];

/// All that a machine is started from.
pub struct Plan {
    /// An empty folder of its own.
    pub dir: PathBuf,
    /// Its monitor's user and group.
    pub id: u32,
    pub shape: Shape,
    /// Each with its path in the jail. A disk that is missing here is an empty one.
    pub files: Vec<(&'static str, PathBuf)>,
    /// The host folders that it may read.
    pub folders: Vec<PathBuf>,
    /// Kept from being evicted while it runs.
    pub in_use: Vec<Entry>,
}

pub struct Vm {
    jail: Jail,
    remote: Mutex<Box<dyn Remote>>,
    control: UnixStream,
    cpu_account: Option<std::fs::File>,
    _share: AbortOnDropHandle<()>,
    _in_use: Vec<Entry>,
}

impl Plan {
    fn has(&self, path: &str) -> bool {
        self.files.iter().any(|(inside, _)| *inside == path)
    }
}

impl Vm {
    /// Returns once the machine has random bytes and a clock of its own. The link is to its slot.
    pub async fn start(
        jailer: &Jailer,
        monitor: &dyn Monitor,
        mut plan: Plan,
        patience: Duration,
    ) -> anyhow::Result<(Self, Link)> {
        let (dir, sockets) = (plan.dir.clone(), plan.dir.join("sockets"));
        let launch = Launch {
            dir: &dir,
            sockets: &sockets,
            id: plan.id,
            shape: plan.shape,
            boots: plan.has(file::KERNEL),
            will_be_saved: plan.has(file::NEW_STATE),
        };
        fs::create_dir(&sockets)?;
        fs::set_permissions(&sockets, Permissions::from_mode(0o755))?;
        let ports = [listen(launch, Port::Control)?, listen(launch, Port::Slot)?];
        let (share, commands) = (listen(launch, Port::Share)?, monitor.listen(launch)?);
        let jail = match confine(jailer, monitor, &mut plan, launch).await {
            Ok(jail) => jail,
            Err(error) => return cgroup::remove(&dir).await.and(Err(error)),
        };
        let waking = async {
            let remote = monitor.start(launch, commands).await?;
            let (mut control, slot) = (ports[0].accept().await?.0, ports[1].accept().await?.0);
            let share = share.accept().await?.0;
            if launch.boots {
                receipt(&mut control).await?;
            }
            wake(&mut control).await?;
            Ok((remote, control, slot, share))
        };
        let (remote, control, slot, share) = attend(&jail, patience, waking).await?;
        let share = AbortOnDropHandle::new(tokio::spawn(share::serve(share, plan.folders)));
        let (reader, writer) = slot.into_split();
        let cpu_account = jail.enclosure.as_ref().and_then(|cgroup| cgroup.cpu_account().ok());
        let vm = Self {
            jail,
            remote: Mutex::new(remote),
            control,
            cpu_account,
            _share: share,
            _in_use: plan.in_use,
        };
        Ok((vm, Link::new(reader, writer)))
    }

    /// Has it mount its disks and start its slot, and then runs `work`. A failure stops the machine.
    pub async fn attach<T>(
        &mut self,
        patience: Duration,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let attaching = async {
            order(&mut self.control, order::Kind::Attach(Default::default())).await?;
            work.await
        };
        attend(&self.jail, patience, attaching).await
    }

    /// Writes it to the files that its plan named, and stops it.
    pub async fn save(self, patience: Duration) -> anyhow::Result<()> {
        attend(&self.jail, patience, self.remote.lock().await.save()).await?;
        self.stop().await
    }

    /// Its monitor's, if a cgroup counts that.
    pub fn cpu_time(&self) -> Option<Duration> {
        rollfarm_guest::cpu_time(self.cpu_account.as_ref()?)
    }

    pub async fn stop(&self) -> anyhow::Result<()> {
        self.jail.stop().await
    }

    /// All that happens inside a machine is its one policy's doing. What happens to a monitor is
    /// not, unless it has run into one of its walls.
    pub async fn post_mortem(&self, reason: &str) -> Loss {
        let Ok(code) = timeout(EXIT_PATIENCE, self.jail.exit_code()).await else {
            return Loss::died(format!("the machine broke off its stream ({reason})"));
        };
        if code == 0 && self.remote.lock().await.saw_reset().await {
            let message = self.jail.stdout.explain("the machine's kernel stopped").await;
            let of_memory = message.contains("deadlocked on memory");
            return if of_memory { Loss::out_of_memory(message) } else { Loss::died(message) };
        }
        if let Some(breach) = self.jail.enclosure.as_ref().and_then(|cgroup| cgroup.breach()) {
            return breach;
        }
        let message = self.jail.stderr.explain(&format!("the monitor exited with {code}")).await;
        if KILLED_BY_SECCOMP.contains(&code) { Loss::died(message) } else { Loss::slot(message) }
    }
}

fn listen(launch: Launch, port: Port) -> anyhow::Result<UnixListener> {
    let name = format!("{PORT_SOCKETS}_{}", port as u32);
    let listener = state::listen(launch.sockets, &name)?;
    jail::give(&launch.sockets.join(name), launch.id)?;
    Ok(listener)
}

async fn confine(
    jailer: &Jailer,
    monitor: &dyn Monitor,
    plan: &mut Plan,
    launch: Launch<'_>,
) -> anyhow::Result<Jail> {
    for (path, _) in file::DISKS {
        if !plan.has(path) {
            let empty = plan.dir.join(path.trim_start_matches('/'));
            create(&empty, NO_DISK_BYTES)?;
            plan.files.push((path, empty));
        }
    }
    let mut sentence = monitor.sentence(launch)?;
    sentence.jail.id = plan.id;
    for (inside, path) in &plan.files {
        let writable = file::DISKS.contains(&(inside, true))
            || launch.will_be_saved && [file::MEMORY, file::NEW_STATE].contains(inside);
        if writable {
            jail::give(path, plan.id)?;
        }
        sentence.bind(path, inside, writable);
    }
    let caps = Caps {
        memory_bytes: plan.shape.memory_bytes + MONITOR_MEMORY,
        pids: plan.shape.processors + MONITOR_THREADS,
        cpus: f64::from(plan.shape.processors) + MONITOR_CPUS,
    };
    jailer.start(&plan.dir, sentence, caps).await
}

/// Makes a sparse file that a monitor can read. The folders above it keep all others out.
pub fn create(path: &Path, bytes: u64) -> std::io::Result<File> {
    let file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.set_len(bytes)?;
    Ok(file)
}

/// Runs a step of a machine's start. If it fails, the machine is stopped, and its last words are
/// the explanation.
async fn attend<T>(
    jail: &Jail,
    patience: Duration,
    step: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let error = tokio::select! {
        done = timeout(patience, step) => match done {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(error)) => error,
            Err(_) => anyhow!("no answer came within {}", humantime::format_duration(patience)),
        },
        code = jail.exit_code() => anyhow!("the monitor exited with {code}"),
    };
    jail.stop().await?;
    if error.is::<crate::fault::Fault>() {
        return Err(error);
    }
    bail!(jail.stdout.explain(&jail.stderr.explain(&format!("{error:#}")).await).await)
}

async fn wake(control: &mut UnixStream) -> anyhow::Result<()> {
    let mut seed = vec![0; SEED_BYTES];
    rand::TryRngCore::try_fill_bytes(&mut rand::rngs::OsRng, &mut seed)?;
    order(control, order::Kind::Reseed(seed.into())).await?;
    for _ in 0..CLOCK_TRIES {
        let (began, now) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
        order(control, order::Kind::SetClock(now.as_nanos() as u64)).await?;
        if began.elapsed() < MAX_CLOCK_LAG {
            break;
        }
    }
    Ok(())
}

async fn order(control: &mut UnixStream, kind: order::Kind) -> anyhow::Result<()> {
    control.write_all(&encode(&Order { kind: Some(kind) })).await?;
    receipt(control).await
}

/// A receipt is empty, so only its length comes.
async fn receipt(control: &mut UnixStream) -> anyhow::Result<()> {
    match control.read_u32_le().await.context("the machine gave no answer")? {
        0 => Ok(()),
        _ => bail!("the machine broke the protocol"),
    }
}
