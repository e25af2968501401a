//! Brings a machine from a booted kernel to a sandbox that is ready for its first command.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;
use rollfarm_guest::vm::{LAYERS, SCRATCH, SHARE, STAGE};
use rollfarm_guest::wire::{Link, SLOT};
use rollfarm_proto::guest::{self, failure::Cause, reply, request, setup::Place, spawn::Program};
use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::runtime::{Interpreter, Machine, Made, Spec};

const INTERPRETER: u32 = 1;
/// The sandbox in which a template rehearses, and what it does there if it has no interpreter.
const REHEARSAL: u32 = Made::SANDBOX + 1;
const COMMANDS: &str = "for program in cat chmod ls mkdir rm sleep touch; do $program --version; \
                        done; sh -c :; python3 -c pass";
const REHEARSAL_MILLISECONDS: u64 = 20_000;

/// What a template has to remember of it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ready {
    pub warm: bool,
    cgroup_version: u32,
}

impl Ready {
    pub fn abilities(self) -> guest::Abilities {
        // No id in a machine is one of the host's.
        guest::Abilities {
            many_users: true,
            shifted_ids: true,
            cgroup_version: self.cgroup_version,
        }
    }
}

/// All of a spec that goes into a machine.
#[derive(Debug)]
pub struct Recipe {
    create: guest::Create,
    /// The host folders that it names, and no others.
    folders: BTreeMap<String, PathBuf>,
    interpreter: Option<Interpreter>,
    env: Vec<String>,
    /// Changes with the files of the host that the image shows.
    _image_digest: String,
}

impl Recipe {
    pub fn new(machine: &Machine, spec: &Spec) -> Self {
        let root = spec.root();
        let names = root.grafts.iter().chain(&root.mounts).map(|folder| &folder.name);
        let folders = names.filter_map(|name| machine.folders.get_key_value(name));
        let may_be_warm = machine.config.worker.warm_interpreter;
        Self {
            folders: folders.map(|(name, path)| (name.clone(), path.clone())).collect(),
            interpreter: spec.interpreter.as_deref().filter(|_| may_be_warm).cloned(),
            env: spec.image.env.clone(),
            _image_digest: spec.image.digest.clone(),
            create: guest::Create {
                root: Some(root),
                memory_bytes: spec.limits.memory_bytes,
                pids: spec.limits.pids,
                disk_bytes: spec.limits.disk_bytes,
                cpus: spec.limits.cpus,
                interpreter: 0,
            },
        }
    }

    /// In the order of their numbers in the share.
    pub fn folders(&self) -> Vec<PathBuf> {
        self.folders.values().cloned().collect()
    }

    /// A `Fault` among the errors is the task's doing.
    pub async fn for_one(&self, link: &Link, has_scratch: bool) -> anyhow::Result<Ready> {
        let cgroup_version = self.set_up(link, has_scratch).await?;
        create(link, Made::SANDBOX, self.create.clone()).await?;
        Ok(Ready { warm: false, cgroup_version })
    }

    /// The same, with the work that pays only if many clones share it.
    pub async fn for_template(&self, link: &Link, has_scratch: bool) -> anyhow::Result<Ready> {
        let cgroup_version = self.set_up(link, has_scratch).await?;
        let warm = self.start_interpreter(link).await?;
        let interpreter = if warm { INTERPRETER } else { 0 };
        self.rehearse(link, interpreter).await?;
        create(link, Made::SANDBOX, guest::Create { interpreter, ..self.create.clone() }).await?;
        Ok(Ready { warm, cgroup_version })
    }

    /// Returns the slot's version of cgroups.
    async fn set_up(&self, link: &Link, has_scratch: bool) -> anyhow::Result<u32> {
        let numbered = self.folders.keys().enumerate();
        let setup = guest::Setup {
            place: Place::Vm.into(),
            stage: STAGE.into(),
            layers: LAYERS.into(),
            scratch: if has_scratch { SCRATCH.into() } else { String::new() },
            folders: numbered.map(|(n, name)| (name.clone(), format!("{SHARE}/{n}"))).collect(),
            cgroups: true,
            ..guest::Setup::default()
        };
        match link.ask(SLOT, request::Kind::Setup(setup)).await? {
            reply::Kind::Abilities(abilities) => Ok(abilities.cgroup_version),
            reply::Kind::Failure(failure) => bail!("cannot set up its slot: {}", failure.message),
            _ => bail!("its slot did not say what it can do"),
        }
    }

    /// A template reads nothing of the operator's folders, so each clone finds them as they are.
    fn root_without_mounts(&self) -> Option<guest::Root> {
        self.create.root.clone().map(|root| guest::Root { mounts: Vec::new(), ..root })
    }

    async fn start_interpreter(&self, link: &Link) -> anyhow::Result<bool> {
        let Some(Interpreter { argv, env, code, modules }) = self.interpreter.clone() else {
            return Ok(false);
        };
        let root = self.root_without_mounts();
        let start = guest::StartInterpreter { id: INTERPRETER, root, env, argv, code, modules };
        let reply = link.ask(SLOT, request::Kind::StartInterpreter(start)).await?;
        Ok(matches!(reply, reply::Kind::Done(_)))
    }

    /// Starts common programs in a sandbox that is then destroyed. Their files stay in the kernel's
    /// cache, which all clones share. Whether they work does not matter.
    async fn rehearse(&self, link: &Link, interpreter: u32) -> anyhow::Result<()> {
        let plan = guest::Create {
            root: self.root_without_mounts(),
            memory_bytes: 128 << 20,
            pids: 32,
            disk_bytes: 16 << 20,
            cpus: 1.0,
            interpreter,
        };
        create(link, REHEARSAL, plan).await?;
        let context =
            |env: &[String]| Some(guest::Context { env: env.into(), ..Default::default() });
        let timeout_milliseconds = REHEARSAL_MILLISECONDS;
        let bounds = Some(guest::Bounds { timeout_milliseconds, ..Default::default() });
        let request = match self.interpreter.clone().filter(|_| interpreter != 0) {
            Some(Interpreter { argv, env, code, .. }) => {
                let program = Program::Python(guest::Python { argv, code, arguments: Vec::new() });
                let (context, program) = (context(&env), Some(program));
                request::Kind::Spawn(guest::Spawn { context, bounds, program })
            }
            None => {
                let (context, command) = (context(&self.env), COMMANDS.into());
                request::Kind::Shell(guest::Shell { context, bounds, command })
            }
        };
        let mut call = link.call(REHEARSAL, request)?;
        let _ = call.input.end().await;
        call.output.reply().await?;
        link.ask(REHEARSAL, request::Kind::Destroy(guest::Destroy {})).await?;
        Ok(())
    }
}

async fn create(link: &Link, sandbox: u32, plan: guest::Create) -> anyhow::Result<()> {
    let reply::Kind::Failure(failure) = link.ask(sandbox, request::Kind::Create(plan)).await?
    else {
        return Ok(());
    };
    let (cause, why) = (failure.cause(), failure.message);
    if matches!(cause, Cause::Guest | Cause::SandboxDied) {
        bail!("cannot make its sandbox: {why}");
    }
    bail!(Fault::Unsupported(format!(
        "cannot make a sandbox with the task's image and limits: {why}"
    )))
}
