//! Chooses the monitor. A machine on which /dev/kvm opens may still be unable to run a guest, so only
//! a boot tells whether KVM works.

use std::fs::{self, OpenOptions};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use rollfarm_proto::v1::Limits;

use super::cache::{Cache, Claim};
use super::factory::{self, Factory, Job};
use super::jail::Jailer;
use super::kernel::Kernel;
use super::monitor::{Firecracker, Monitor, Qemu};
use super::{blocking, folder, program};
use crate::runtime::Machine;

/// The file in which a failed boot is remembered, so that not every start waits for another.
const WHY: &str = "why";
/// For how long. A worker that cannot fall back on emulation tries again sooner.
const MEMORY_WITH_EMULATION: Duration = Duration::from_secs(3600);
const MEMORY_WITHOUT: Duration = Duration::from_secs(60);
/// The monitor's user for this boot: just below those of slots.
const ID: u32 = (1 << 30) - 1;

pub async fn find_factory(machine: Arc<Machine>) -> anyhow::Result<Factory> {
    let (config, owner) = (&machine.config.microvm, machine.clone());
    let (firecracker, qemu) = (program::find(&config.firecracker), program::find(&config.qemu));
    if firecracker.is_none() && qemu.is_none() {
        bail!(
            "there is no monitor; install Firecracker or QEMU (Debian's qemu-system-x86), or name \
             one in microvm.firecracker or microvm.qemu"
        );
    }
    let (kernel, jailer, cache) = blocking(move || {
        let Machine { home, config, .. } = &*owner;
        let (dir, most) = (folder(home.state_dir()).join("cache"), config.microvm.max_cache);
        let kernel = Arc::new(Kernel::load(home.state_dir())?);
        Ok((kernel, Jailer::new(home)?, Cache::open(dir, home.dir(), most.as_u64())?))
    })
    .await?;
    let with = |monitor: Box<dyn Monitor>| {
        let (kernel, jailer, cache) = (kernel.clone(), jailer.clone(), cache.clone());
        Factory { machine: machine.clone(), monitor, kernel, jailer, cache }
    };

    let mut failures = Vec::new();
    if let Some(path) = firecracker {
        match async { try_kvm(with(Box::new(Firecracker::open(path).await?))).await }.await {
            Ok(factory) => return Ok(factory),
            Err(error) => failures.push(format!("Firecracker: {error:#}")),
        }
    }
    if let Some(path) = qemu {
        let qemu = Qemu::open(path.clone()).await;
        let qemu = qemu.with_context(|| format!("cannot use {}", path.display()))?;
        match try_kvm(with(Box::new(qemu.clone()))).await {
            Ok(factory) => return Ok(factory),
            Err(error) => failures.push(format!("QEMU: {error:#}")),
        }
        if config.allow_emulation {
            tracing::info!("machines are emulated, as KVM does not work ({})", failures.join("; "));
            return Ok(with(Box::new(qemu.emulating())));
        }
    }
    bail!(
        "KVM does not work ({}). Use a host with hardware virtualization, and a user in the group \
         `kvm`. For tests only, microvm.allow_emulation = true has QEMU emulate the processor, \
         which is no security boundary",
        failures.join("; ")
    )
}

async fn try_kvm(factory: Factory) -> anyhow::Result<Factory> {
    let device = OpenOptions::new().read(true).write(true).open("/dev/kvm");
    device.context("cannot open /dev/kvm")?;
    let (cache, config) = (&factory.cache, &factory.machine.config.microvm);
    let name = cache.passing("no-kvm", &format!("{} {:?}", factory.identity(), config.kvm_timeout));
    if let Some(failure) = cache.get(&name) {
        let memory = if config.allow_emulation { MEMORY_WITH_EMULATION } else { MEMORY_WITHOUT };
        let why = failure.dir.join(WHY);
        if why.metadata()?.modified()?.elapsed().is_ok_and(|age| age < memory) {
            bail!(fs::read_to_string(why)?);
        }
        cache.discard(&failure.dir);
    }
    let job =
        Job { id: ID, shape: factory::shape(&Limits::default()), patience: config.kvm_timeout };
    let Err(error) = factory.booted(job).await else { return Ok(factory) };
    let why = format!("no guest booted: {error:#}");
    if let Claim::Missing(draft) = cache.claim(name).await? {
        fs::write(draft.path(WHY), &why)?;
        draft.commit().await?;
    }
    bail!(why)
}
