//! Makes machines. There are two kinds of template: a *booted* one holds a kernel that has seen no
//! disk, and a *ready* one, made from it, holds a sandbox of one image with one set of limits.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rollfarm_guest::wire::Link;
use rollfarm_proto::v1::Limits;
use sha2::{Digest, Sha256};

use super::cache::{Cache, Claim, Draft, Entry};
use super::jail::Jailer;
use super::kernel::Kernel;
use super::monitor::{Monitor, Shape, file};
use super::ready::{Ready, Recipe};
use super::vm::{self, Plan, Vm};
use super::{blocking, disks};
use crate::runtime::{Machine, Order};
use crate::state;

/// The files of a template.
const MEMORY: &str = "memory";
const STATE: &str = "state";
const SCRATCH: &str = "scratch";
const READY: &str = "ready.json";

/// For the kernel, the guest and a warm interpreter, beside what a kernel needs for each page.
const GUEST_MEMORY: u64 = 160 << 20;
/// Memory comes in steps, so that many limits share a booted template.
const MEMORY_STEP: u64 = 256 << 20;
const LEAST_MEMORY: u64 = 512 << 20;
/// Firecracker's limit.
const MAX_PROCESSORS: usize = 32;

static GUEST_DIGEST: LazyLock<String> = LazyLock::new(|| hex::encode(Sha256::digest(crate::GUEST)));

pub struct Factory {
    pub machine: Arc<Machine>,
    pub monitor: Box<dyn Monitor>,
    pub kernel: Arc<Kernel>,
    pub jailer: Jailer,
    pub cache: Cache,
}

/// What making one machine goes by.
#[derive(Clone, Copy)]
pub struct Job {
    /// The user and group of its monitors.
    pub id: u32,
    pub shape: Shape,
    /// For each step.
    pub patience: Duration,
}

pub fn shape(limits: &Limits) -> Shape {
    let memory = limits.memory_bytes + limits.memory_bytes / 24 + GUEST_MEMORY;
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_PROCESSORS);
    Shape {
        memory_bytes: memory.next_multiple_of(MEMORY_STEP).max(LEAST_MEMORY),
        processors: (limits.cpus.ceil() as u32).clamp(1, cores as u32),
    }
}

impl Job {
    fn plan(self, dir: PathBuf, disks: &[Entry], folders: Vec<PathBuf>) -> Plan {
        let files = file::DISKS.iter().zip(disks);
        let files =
            files.map(|((inside, _), disk)| (*inside, disk.dir.join(disks::DISK))).collect();
        Plan { dir, id: self.id, shape: self.shape, files, folders, in_use: disks.into() }
    }
}

fn add_scratch(plan: &mut Plan, scratch: Option<PathBuf>) -> bool {
    let has_scratch = scratch.is_some();
    plan.files.extend(scratch.map(|path| (file::DISKS[2].0, path)));
    has_scratch
}

impl Factory {
    /// Tells this monitor, kernel and guest from all others.
    pub fn identity(&self) -> String {
        let (monitor, kernel) = (&self.monitor, &self.kernel.digest);
        let (version, program) = (env!("CARGO_PKG_VERSION"), &monitor.program().identity);
        format!("{version} {program} {} {kernel} {}", monitor.is_emulated(), *GUEST_DIGEST)
    }

    pub async fn make(&self, order: &Order<'_>) -> anyhow::Result<(Vm, Link, Ready)> {
        let Order { spec, dir, .. } = *order;
        let job = Job { id: order.id_base, shape: shape(&spec.limits), patience: order.timeout };
        let disks = disks::of_image(&self.cache, &self.machine.store, &spec.image).await?;
        let templates = self.machine.config.microvm.templates;
        let recipe = Recipe::new(&self.machine, spec);
        let mut plan = job.plan(dir.into(), &disks, recipe.folders());
        let ids: Vec<_> = disks.iter().map(|disk| &disk.id).collect();
        let key = format!("{} {:?} {ids:?} {recipe:?}", self.identity(), job.shape);
        let name = self.cache.passing("ready", &key);

        // A template costs more than one machine does, and a snapshot holds an episode's own files.
        if templates && spec.image.added_layers() == 0 && self.cache.is_wanted_again(&name) {
            let template = match self.cache.claim(name).await? {
                Claim::Found(template) => template,
                Claim::Missing(draft) => {
                    self.make_ready(job, &disks, &recipe, &spec.limits, draft).await?
                }
            };
            let ready = serde_json::from_slice(&fs::read(template.dir.join(READY))?)?;
            if template.dir.join(SCRATCH).exists() {
                let copy = disks::copy(template.dir.join(SCRATCH), dir.join(SCRATCH)).await?;
                add_scratch(&mut plan, Some(copy));
            }
            let (vm, link) = self.clone_from(template, job, plan, None).await?;
            return Ok((vm, link, ready));
        }
        let scratch = disks::scratch(&spec.limits, dir.join(SCRATCH)).await?;
        let has_scratch = add_scratch(&mut plan, scratch);
        let (mut vm, link) = match templates {
            true => self.clone_from(self.booted(job).await?, job, plan, None).await?,
            false => self.boot(job, plan).await?,
        };
        let ready = vm.attach(job.patience, recipe.for_one(&link, has_scratch)).await?;
        Ok((vm, link, ready))
    }

    pub async fn booted(&self, job: Job) -> anyhow::Result<Entry> {
        let name = self.cache.passing("booted", &format!("{} {:?}", self.identity(), job.shape));
        let draft = match self.cache.claim(name).await? {
            Claim::Found(template) => return Ok(template),
            Claim::Missing(draft) => draft,
        };
        let dir = self.workbench()?;
        let making = async {
            let mut plan = job.plan(dir.clone(), &[], Vec::new());
            vm::create(&draft.path(MEMORY), job.shape.memory_bytes)?;
            vm::create(&draft.path(STATE), 0)?;
            plan.files.push((file::MEMORY, draft.path(MEMORY)));
            plan.files.push((file::NEW_STATE, draft.path(STATE)));
            let (vm, _link) = self.boot(job, plan).await?;
            vm.save(job.patience).await
        };
        making.await.and(state::remove_tree(&dir).await.map_err(Into::into))?;
        draft.commit().await
    }

    async fn make_ready(
        &self,
        job: Job,
        disks: &[Entry],
        recipe: &Recipe,
        limits: &Limits,
        draft: Draft,
    ) -> anyhow::Result<Entry> {
        let (booted, dir) = (self.booted(job).await?, self.workbench()?);
        let making = async {
            let mut plan = job.plan(dir.clone(), disks, recipe.folders());
            let scratch = disks::scratch(limits, draft.path(SCRATCH)).await?;
            let has_scratch = add_scratch(&mut plan, scratch);
            let (mut vm, link) = self.clone_from(booted, job, plan, Some(&draft)).await?;
            let ready = vm.attach(job.patience, recipe.for_template(&link, has_scratch)).await?;
            vm.save(job.patience).await?;
            anyhow::Ok(fs::write(draft.path(READY), serde_json::to_vec(&ready)?)?)
        };
        making.await.and(state::remove_tree(&dir).await.map_err(Into::into))?;
        draft.commit().await
    }

    /// A folder for a machine that becomes a template. It is swept like a slot's.
    fn workbench(&self) -> std::io::Result<PathBuf> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        let dir = self.machine.home.dir().join(format!("template-{}", NEXT.fetch_add(1, Relaxed)));
        fs::create_dir(&dir).map(|()| dir)
    }

    async fn boot(&self, job: Job, mut plan: Plan) -> anyhow::Result<(Vm, Link)> {
        let (kernel, initrd) = (self.kernel.clone(), plan.dir.join("initrd"));
        plan.files.push((file::KERNEL, kernel.image(self.monitor.needs_elf())));
        plan.files.push((file::INITRD, initrd.clone()));
        blocking(move || kernel.write_initrd(vm::create(&initrd, 0)?)).await?;
        Vm::start(&self.jailer, &*self.monitor, plan, job.patience).await
    }

    /// A clone that is to be saved to `draft` runs on a copy of the template's memory.
    async fn clone_from(
        &self,
        template: Entry,
        job: Job,
        mut plan: Plan,
        draft: Option<&Draft>,
    ) -> anyhow::Result<(Vm, Link)> {
        let mut memory = template.dir.join(MEMORY);
        if let Some(draft) = draft {
            memory = disks::copy(memory, draft.path(MEMORY)).await?;
            vm::create(&draft.path(STATE), 0)?;
            plan.files.push((file::NEW_STATE, draft.path(STATE)));
        }
        plan.files.extend([(file::MEMORY, memory), (file::STATE, template.dir.join(STATE))]);
        plan.in_use.push(template.clone());
        let started = Vm::start(&self.jailer, &*self.monitor, plan, job.patience).await;
        // Or a damaged template would fail every episode until the host boots again.
        started.inspect_err(|_| self.cache.discard(&template.dir))
    }
}
