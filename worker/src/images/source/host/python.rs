//! Finds the folders that a Python environment needs, and no others.

use std::collections::BTreeSet;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::SYSTEM_FOLDERS;
use super::skeleton::Skeleton;

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(2);
const MAX_OUTPUT: u64 = 1 << 20;
/// All that is shown of a prefix that holds more than an environment, such as a home or a project.
const PREFIX_PARTS: [&str; 4] = ["bin", "include", "lib", "lib64"];
const MAX_LINK_HOPS: usize = 16;

pub struct Python {
    /// The folder of the interpreter, which goes first on `PATH`.
    pub programs: PathBuf,
    pub env: Vec<String>,
    pub grafts: Vec<String>,
    /// Their times change when packages are installed.
    pub packages: Vec<PathBuf>,
    /// Paths that Python uses and that are links on the host, with where they lead.
    links: Vec<(PathBuf, PathBuf)>,
    files: Vec<(PathBuf, Vec<u8>)>,
}

#[derive(Deserialize)]
struct Layout {
    executable: PathBuf,
    prefixes: Vec<PathBuf>,
    packages: Vec<PathBuf>,
    user_base: Option<PathBuf>,
    home: PathBuf,
}

impl Python {
    pub fn ask(interpreter: &Path) -> anyhow::Result<Self> {
        let mut output = tempfile::tempfile()?;
        // `-E` leaves out PYTHONPATH, which a sandbox will not have. Relative imports start at `/`.
        let is_path = interpreter.components().count() > 1;
        let program = if is_path { std::path::absolute(interpreter)? } else { interpreter.into() };
        let mut child = Command::new(program)
            .args(["-E", "-c", include_str!("layout.py")])
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        let start = Instant::now();
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if start.elapsed() < TIMEOUT => std::thread::sleep(POLL),
                None => {
                    child.kill().and_then(|()| child.wait())?;
                    bail!("it hangs");
                }
            }
        };
        ensure!(status.success(), "it failed with {status}");
        let mut text = String::new();
        output.rewind()?;
        output.take(MAX_OUTPUT).read_to_string(&mut text)?;
        let layout = serde_json::from_str(text.lines().last().unwrap_or_default());
        Ok(Self::of(layout.context("it does not answer as Python would")?))
    }

    fn of(layout: Layout) -> Self {
        let home = layout.home.canonicalize().unwrap_or(layout.home);
        let holds_a_home = |folder: &Path| {
            home.starts_with(folder)
                || folder == home.join(".local")
                || ["/home", "/root", "/tmp", "/var"].iter().any(|it| folder == Path::new(it))
                || folder.parent() == Some(Path::new("/home"))
        };
        let mut wanted = layout.packages.clone();
        let mut files = Vec::new();
        for (prefix, real) in
            layout.prefixes.iter().filter_map(|it| Some((it, it.canonicalize().ok()?)))
        {
            let is_project = [".git", "pyproject.toml"].iter().any(|it| real.join(it).exists());
            if holds_a_home(&real) || is_project {
                wanted.extend(PREFIX_PARTS.map(|part| prefix.join(part)));
                let config = prefix.join("pyvenv.cfg");
                files.extend(std::fs::read(&config).map(|content| (config, content)));
            } else {
                wanted.push(prefix.clone());
            }
        }
        let real = |path: &PathBuf| path.canonicalize().ok().filter(|real| !holds_a_home(real));
        let folders: BTreeSet<_> =
            wanted.iter().filter_map(real).filter(|it| it.is_dir()).collect();
        let mut shown: Vec<PathBuf> = SYSTEM_FOLDERS.map(Into::into).into();
        for folder in folders {
            if !shown.iter().any(|shown| folder.starts_with(shown)) {
                shown.push(folder);
            }
        }
        let is_hidden = |path: &Path| !shown.iter().any(|shown| path.starts_with(shown));
        wanted.sort();
        wanted.extend(link_chain(&layout.executable));
        let links = wanted.iter().filter_map(|path| Some((path.clone(), real(path)?)));
        let user_base = layout.user_base.map(|base| format!("PYTHONUSERBASE={}", base.display()));
        files.retain(|(path, _)| is_hidden(path));
        Self {
            programs: layout.executable.parent().unwrap_or(Path::new("/usr/bin")).into(),
            env: user_base.into_iter().collect(),
            links: links.filter(|(path, real)| is_hidden(path) && !is_hidden(real)).collect(),
            grafts: shown[SYSTEM_FOLDERS.len()..]
                .iter()
                .filter_map(|it| Some(it.to_str()?.into()))
                .collect(),
            packages: layout.packages,
            files,
        }
    }

    pub fn add_to(&self, skeleton: &mut Skeleton, path_variable: &str) {
        for (path, target) in &self.links {
            skeleton.link(path, target);
        }
        for (path, content) in &self.files {
            skeleton.file(path, &**content);
        }
        // `su -` starts from a PATH of its own.
        if let Some((name, value)) = path_variable.split_once('=')
            && let Ok(value) = shlex::try_quote(value)
        {
            skeleton.file("/etc/profile.d/python.sh", format!("export {name}={value}\n"));
        }
    }
}

/// A path, and each path that following its links passes through.
fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |path: &PathBuf| Some(path.parent()?.join(std::fs::read_link(path).ok()?));
    let is_plain = |path: &PathBuf| path.components().all(|name| name.as_os_str() != "..");
    std::iter::successors(Some(path.to_owned()), next).take(MAX_LINK_HOPS).filter(is_plain)
}
