//! `docker`: many sandboxes in one long-lived, hardened container.

mod apparmor;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::future::BoxFuture;
use rollfarm_guest::wire::Link;
use rollfarm_proto::guest::{self, setup::Place};

use self::apparmor::AppArmor;
use super::engine::{self, Container, Engine, Plan};
use super::{Abilities, Greeting, Kind, Loss, Machine, Order, Runtime, Slot, Spec, Started};
use crate::daemon;
use crate::fault::Fault;
use crate::state::{self, Home};

pub const KIND: Kind = Kind {
    name: "docker",
    fallback: true,
    open: |machine| Box::pin(open(machine)),
    sweep: |home| Box::pin(sweep(home)),
};

/// What the guest needs to make sandboxes. Their programs hold none of these on the host.
const CAPABILITIES: &[&str] = &[
    "SYS_ADMIN",
    "SYS_CHROOT",
    "SETUID",
    "SETGID",
    "SETPCAP",
    "SETFCAP",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
];
/// In a slot's folder. Named for this runtime, because what is in it belongs to root.
const SCRATCH: &str = "docker-scratch";
/// The most that Linux takes. Told of no limit, Docker leaves systemd's default in place, and then
/// a few sandboxes at their own limits could keep the rest of the slot from starting a process.
const SLOT_PIDS: i64 = 1 << 22;
/// How long a guest has to clean up once its stream has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

struct Docker {
    engine: Engine,
    apparmor: Option<AppArmor>,
}

async fn open(machine: Arc<Machine>) -> anyhow::Result<Box<dyn Runtime>> {
    let engine = Engine::connect(machine).await?;
    ensure!(
        !engine.has("rootless") && !engine.has("userns"),
        "Docker is rootless or has userns-remap, so a slot cannot give its sandboxes ids and \
         cgroups of their own; use `docker-dedicated`, or point DOCKER_HOST at a plain daemon"
    );
    let apparmor = match engine.has("apparmor") {
        true => Some(AppArmor::load(&engine.config().apparmor_profile).await),
        false => None,
    };
    Ok(Box::new(Docker { engine, apparmor }))
}

impl Runtime for Docker {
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
            let profile = self.apparmor.as_ref().map(AppArmor::profile);
            let mut started = self.start(&order, profile).await;
            if let (Err(error), Some(apparmor)) = (&started, &self.apparmor)
                && let Some(other) = apparmor.fall_back(error)
            {
                started = self.start(&order, Some(other)).await;
            }
            started.map_err(|error| Fault::Slot(format!("cannot start a slot: {error:#}")))
        })
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec![self.engine.version_note()];
        notes
            .push(self.apparmor.as_ref().map_or("no AppArmor on this host".into(), AppArmor::note));
        notes.extend(self.engine.has("selinux").then(|| "SELinux does not confine slots".into()));
        notes
    }

    fn remedy(&self) -> String {
        "It needs Linux 5.15 or later, and a daemon that allows SYS_ADMIN and sees \
         worker.state_dir at the same path; `docker-dedicated` needs less"
            .into()
    }
}

impl Docker {
    async fn start(&self, order: &Order<'_>, profile: Option<&str>) -> anyhow::Result<Started> {
        let Engine { docker, machine, .. } = &self.engine;
        let (door, scratch) = (order.dir.join("door"), order.dir.join(SCRATCH));
        fs::create_dir_all(&door)?;
        fs::create_dir_all(&scratch)?;
        let (mut plan, setup) = self.plan(&door, &scratch, order.id_base);
        plan.body.image = Some(daemon::guest_image(docker).await?);
        if let Some(profile) = profile {
            plan.security_option(format!("apparmor={profile}"));
        }

        // An attached stream passes through the daemon and its shim, which is many times slower.
        let listener = state::listen(&door, "socket").context("cannot make the slot's socket")?;
        let container = Container::new(docker, &machine.home, order.id);
        let launch = async {
            container.create(&plan).await?;
            container.attach_stderr().await?;
            container.start(&plan).await?;
            tokio::select! {
                accepted = listener.accept() => Ok(accepted?.0),
                () = container.words.ended() => bail!(container.words.explain("it exited").await),
            }
        };
        let stream = container.or_remove(order.timeout, launch).await;
        fs::remove_file(door.join("socket"))?;
        let (reader, writer) = stream?.into_split();
        let slot = DockerSlot { container, machine: machine.clone(), dir: order.dir.into() };
        Ok(Started {
            link: Link::new(reader, writer),
            greeting: Greeting::Setup(setup),
            slot: Box::new(slot),
        })
    }

    fn plan(&self, door: &Path, scratch: &Path, id_base: u32) -> (Plan, guest::Setup) {
        let machine = &self.engine.machine;
        let command = ["/guest", "slot", "--socket", "/door/socket"];
        let mut plan = self.engine.hardened(KIND.name, &command, CAPABILITIES);
        let mut setup = guest::Setup {
            place: Place::Container.into(),
            stage: "/stage".into(),
            layers: "/layers".into(),
            scratch: "/scratch".into(),
            id_base,
            cgroups: true,
            ..guest::Setup::default()
        };
        plan.host.pids_limit = Some(SLOT_PIDS);
        plan.tmpfs(&setup.stage, "size=1m".into());
        plan.bind_read_only(door, "/door");
        plan.bind_read_only(machine.store.layers_dir(), &setup.layers);
        plan.bind_writable(scratch, &setup.scratch);
        for (index, (name, folder)) in machine.folders.iter().enumerate() {
            let inside = format!("/folders/{index}");
            plan.bind_read_only(folder, &inside);
            setup.folders.insert(name.clone(), inside);
        }
        if self.engine.has("selinux") {
            // A confined container may neither mount nor read folders that we must not relabel.
            plan.security_option("label=disable".into());
        }
        (plan, setup)
    }
}

struct DockerSlot {
    container: Container,
    machine: Arc<Machine>,
    dir: PathBuf,
}

impl Slot for DockerSlot {
    fn root<'a>(&'a self, spec: &'a Spec) -> BoxFuture<'a, Result<guest::Root, Fault>> {
        Box::pin(async {
            let layers = self.machine.store.with_owners(&spec.image).await?;
            Ok(guest::Root { layers, ..spec.root() })
        })
    }

    fn post_mortem<'a>(&'a self, reason: &'a str) -> BoxFuture<'a, Loss> {
        Box::pin(async move {
            let event = format!("the slot {} is gone ({reason})", self.container.name);
            Loss::slot(self.container.words.explain(&event).await)
        })
    }

    fn stop(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            if tokio::time::timeout(EXIT_TIMEOUT, self.container.words.ended()).await.is_err() {
                let found = self.container.inspect(false).await;
                engine::thaw(found.into_iter().filter_map(|found| found.id).collect()).await;
            }
            self.container.remove().await?;
            remove_scratch(&self.machine.home, &self.dir).await
        })
    }
}

async fn sweep(home: &Home) -> anyhow::Result<()> {
    engine::sweep(home).await?;
    for dir in home.slot_dirs() {
        remove_scratch(home, &dir).await?;
    }
    Ok(())
}

/// A guest that was killed leaves files that a worker who is not root cannot delete.
async fn remove_scratch(home: &Home, slot_dir: &Path) -> anyhow::Result<()> {
    match state::remove_tree(&slot_dir.join(SCRATCH)).await {
        Ok(()) => Ok(()),
        Err(_) => engine::remove_as_root(home, slot_dir, SCRATCH).await,
    }
}
