//! The images `host` and `host-python`: the machine's own programs, under a made-up skeleton.

mod python;
mod skeleton;

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::fault::Fault;
use crate::images::catalog::{Key, Settings, Source};
use crate::images::image::Parts;
use crate::images::{Image, Store, blocking, sha256};
use python::Python;
use skeleton::Skeleton;

const HOST: &str = "host";
const HOST_PYTHON: &str = "host-python";
/// On most systems all but the first are links into it.
const SYSTEM_FOLDERS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Each changes when packages do.
const PACKAGE_LISTS: [&str; 8] = [
    "/var/lib/dpkg/status",
    "/var/lib/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
    "/usr/lib/sysimage/rpm/Packages.db",
    "/var/lib/pacman/local",
    "/lib/apk/db/installed",
    "/usr/bin",
    "/usr/local/bin",
];

pub struct Host {
    interpreter: Option<PathBuf>,
    /// Asked once, since slots are given the folders when they start.
    python: OnceLock<Result<Python, String>>,
}

impl Host {
    pub fn new(interpreter: Option<PathBuf>) -> Self {
        Self { interpreter, python: OnceLock::new() }
    }

    pub fn all_grafts(&self) -> Vec<String> {
        grafts(self.python().ok())
    }

    fn python(&self) -> Result<&Python, Fault> {
        let Some(interpreter) = &self.interpreter else {
            return Err(Fault::Unsupported(
                "it needs a private farm that Python has started, or images.python set to an \
                 interpreter on the worker"
                    .into(),
            ));
        };
        let python = self.python.get_or_init(|| {
            Python::ask(interpreter).map_err(|error| {
                format!(
                    "images.python is {}, which cannot be used: {error:#}",
                    interpreter.display()
                )
            })
        });
        python.as_ref().map_err(Fault::internal)
    }
}

pub fn is_host(name: &str) -> bool {
    name == HOST || name == HOST_PYTHON
}

pub async fn resolve(store: &Store, name: &str) -> Result<Arc<Image>, Fault> {
    let (owner, has_python) = (store.clone(), name == HOST_PYTHON);
    let view = blocking(move || {
        let python = has_python.then(|| owner.0.host.python()).transpose()?;
        View::new(python).map_err(|error| Fault::Internal(format!("cannot look at /: {error}")))
    });
    let view = view.await?;
    let key = Key::new(name, &view.identity);
    let is_current = |image: &Arc<Image>| image.digest == view.digest;
    if let Some(image) = store.load(&key).await?.filter(is_current) {
        return Ok(image);
    }
    let _filling = store.lock(&key.claim()).await?;
    if let Some(image) = store.load(&key).await?.filter(is_current) {
        return Ok(image);
    }
    let owner = store.clone();
    let parts = blocking(move || {
        let View { digest, mut skeleton, env, grafts, .. } = view;
        skeleton.copy_from_host();
        let layer = owner.take_layer(&*skeleton.archive().map_err(Fault::internal)?)?;
        let settings = Settings { env: Some(env), ..Settings::default() };
        Ok(Parts { digest, layers: vec![layer], settings, grafts })
    });
    store.keep(key, name, Source::Host, parts.await?).await
}

/// The image as far as it can be known without reading the machine's files.
struct View {
    /// Tells one Python environment from another.
    identity: String,
    digest: String,
    skeleton: Skeleton,
    env: Vec<String>,
    grafts: Vec<String>,
}

impl View {
    fn new(python: Option<&Python>) -> std::io::Result<Self> {
        let grafts = grafts(python);
        let mut skeleton = Skeleton::made_up();
        for path in SYSTEM_FOLDERS {
            if let Ok(target) = std::fs::read_link(path) {
                skeleton.link(path, target);
            }
        }
        grafts.iter().for_each(|path| skeleton.way_to(Path::new(path)));
        let mut env = vec![format!("PATH={SYSTEM_PATH}"), "LANG=C.UTF-8".into()];
        let mut watched: Vec<PathBuf> = PACKAGE_LISTS.map(Into::into).into();
        watched.extend(skeleton::copied());
        if let Some(python) = python {
            env[0] = format!("PATH={}:{SYSTEM_PATH}", python.programs.display());
            env.extend(python.env.iter().cloned());
            watched.extend(python.packages.iter().cloned());
            python.add_to(&mut skeleton, &env[0]);
        }
        let identity = format!("{grafts:?} {env:?}");
        let mut state = format!("{identity} {}", sha256(skeleton.archive()?));
        for (path, file) in watched.iter().filter_map(|path| Some((path, path.metadata().ok()?))) {
            let _ =
                write!(state, " {path:?} {} {}.{}", file.len(), file.mtime(), file.mtime_nsec());
        }
        Ok(Self { identity, digest: sha256(state), skeleton, env, grafts })
    }
}

fn grafts(python: Option<&Python>) -> Vec<String> {
    let is_folder = |path: &&str| Path::new(path).symlink_metadata().is_ok_and(|it| it.is_dir());
    let system = SYSTEM_FOLDERS.into_iter().filter(is_folder).map(String::from);
    system.chain(python.into_iter().flat_map(|python| python.grafts.iter().cloned())).collect()
}
