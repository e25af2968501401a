//! Where a kernel and its modules come from.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

/// Depends on the newest of Debian's kernels for virtual machines.
const DEBIAN_PACKAGE: &str = "linux-image-cloud-amd64";

pub enum Source {
    /// Debian's cloud kernel, from the host's apt sources.
    Apt,
    /// A Debian package of a kernel, or a vmlinuz or vmlinux.
    File { path: PathBuf, modules: Option<PathBuf> },
}

pub(super) enum Modules {
    In(PathBuf),
    /// In their usual place under this root.
    Under(PathBuf),
}

impl Modules {
    pub fn of(self, release: &str) -> anyhow::Result<PathBuf> {
        let root = match self {
            Self::In(folder) => return Ok(folder),
            Self::Under(root) => root,
        };
        let places = ["lib/modules", "usr/lib/modules"].map(|place| root.join(place).join(release));
        let found = places.into_iter().find(|folder| folder.is_dir());
        found.with_context(|| format!("the modules of Linux {release} are missing; pass --modules"))
    }
}

impl Source {
    /// The kernel's file. What has to be fetched or unpacked goes to `workshop`.
    pub(super) fn find(&self, workshop: &Path) -> anyhow::Result<(PathBuf, Modules)> {
        let (mut path, modules) = match self {
            Self::Apt => (download(workshop)?, None),
            Self::File { path, modules } => (path.clone(), modules.clone()),
        };
        ensure!(path.is_file(), "{} is not a file", path.display());
        let mut path_to_root = path.canonicalize()?;
        if path.extension().is_some_and(|extension| extension == "deb") {
            let root = workshop.join("package");
            run(Command::new("dpkg-deb").arg("--extract").arg(&path_to_root).arg(&root))?;
            let found = only(&root.join("boot"), |name| name.starts_with("vmlinuz"));
            path_to_root = found.with_context(|| format!("{} holds no kernel", path.display()))?;
            path.clone_from(&path_to_root);
        }
        // The kernel is in `boot`.
        let root = path_to_root.ancestors().nth(2).unwrap_or(Path::new("/"));
        Ok((path, modules.map_or_else(|| Modules::Under(root.into()), Modules::In)))
    }
}

fn download(folder: &Path) -> anyhow::Result<PathBuf> {
    let fetch = || {
        let listed = run(Command::new("apt-cache").args(["depends", DEBIAN_PACKAGE]))?;
        let mut needed = listed.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        let package = needed.find(|name| name.starts_with("linux-image-"));
        let package = package.context("apt does not know it")?;
        run(Command::new("apt-get").args(["download", package]).current_dir(folder))?;
        only(folder, |name| name.ends_with(".deb")).context("apt fetched nothing")
    };
    fetch().with_context(|| {
        format!(
            "cannot fetch {DEBIAN_PACKAGE}; on Debian run `apt-get update`, and elsewhere name a \
             kernel's package or vmlinuz"
        )
    })
}

fn only(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Option<PathBuf> {
    let mut entries = fs::read_dir(folder).ok()?.flatten();
    Some(entries.find(|entry| is_wanted(&entry.file_name().to_string_lossy()))?.path())
}

fn run(command: &mut Command) -> anyhow::Result<String> {
    let name = command.get_program().display().to_string();
    let ran = command.env("LC_ALL", "C").stdin(Stdio::null()).output();
    let ran = ran.with_context(|| format!("cannot run {name}"))?;
    if !ran.status.success() {
        bail!("{name} says {:?}", String::from_utf8_lossy(&ran.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&ran.stdout).into())
}
