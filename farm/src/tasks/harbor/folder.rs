//! Reads the files in one of a task's folders.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rollfarm_proto::v1::{File, file::Kind};

use super::ignore::Rules;
use crate::config::MAX_MESSAGE_BYTES;
use crate::tasks::{Error, json};

pub const DOCKERFILE: &str = "Dockerfile";
const DOCKERIGNORE: &str = ".dockerignore";
const HARBORIGNORE: &str = ".harborignore";

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// A Docker build context: links stay links, and `.dockerignore` holds.
    Build,
    /// Copied to a sandbox: links are followed within the task, and `.harborignore` holds.
    Upload,
}

/// The files under `task/name`, with relative paths, in order.
pub fn read(task: &Path, name: &str, purpose: Use) -> Result<Vec<File>, Error> {
    let task = task.canonicalize().map_err(|error| Error::new(task, error))?;
    let root = task.join(name);
    let rules = match purpose {
        Use::Build => Rules::docker(&text(&root.join(DOCKERIGNORE))?.unwrap_or_default()),
        Use::Upload => Rules::default(),
    };
    let mut walk = Walk { task, purpose, rules, files: Vec::new(), bytes: 0, open: Vec::new() };
    walk.folder(&walk.resolve(&root)?, "")?;
    Ok(walk.files)
}

/// A text file that may be missing.
pub fn text(path: &Path) -> Result<Option<String>, Error> {
    match fs::read(path) {
        Ok(bytes) => json::decode(path, bytes).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::new(path, error)),
    }
}

struct Walk {
    task: PathBuf,
    purpose: Use,
    rules: Rules,
    files: Vec<File>,
    bytes: u64,
    /// The folders being read, to find a link that leads back into one.
    open: Vec<PathBuf>,
}

impl Walk {
    /// A task from a stranger must not be able to pick up this machine's files.
    fn resolve(&self, path: &Path) -> Result<PathBuf, Error> {
        let real = path.canonicalize().map_err(|error| Error::new(path, error))?;
        if !real.starts_with(&self.task) {
            return Err(Error::new(path, "it links to outside its task; put a copy in its place"));
        }
        if self.open.contains(&real) {
            return Err(Error::new(path, "it links to a folder that holds it"));
        }
        Ok(real)
    }

    fn folder(&mut self, folder: &Path, prefix: &str) -> Result<(), Error> {
        if self.purpose == Use::Upload
            && let Some(patterns) = text(&folder.join(HARBORIGNORE))?
        {
            self.rules.add_git(prefix, &patterns);
        }
        let mut paths = fs::read_dir(folder)
            .and_then(|entries| {
                entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>()
            })
            .map_err(|error| Error::new(folder, error))?;
        paths.sort();
        self.open.push(folder.into());
        for path in paths {
            let name = utf8(&path, path.file_name().unwrap_or_default().as_ref())?;
            if self.purpose == Use::Build || name != HARBORIGNORE {
                self.entry(&path, format!("{prefix}{name}"))?;
            }
        }
        self.open.pop();
        Ok(())
    }

    fn entry(&mut self, path: &Path, relative: String) -> Result<(), Error> {
        let failed = |error| Error::new(path, error);
        let building = self.purpose == Use::Build;
        let ignored =
            self.rules.ignores(&relative, path.is_dir()) && !(building && relative == DOCKERFILE);
        if ignored && !(building && self.rules.has_exceptions()) {
            return Ok(());
        }
        let real =
            if building && relative != DOCKERFILE { path.into() } else { self.resolve(path)? };
        let metadata = real.symlink_metadata().map_err(failed)?;
        // As in git, so that a task has one digest whatever the umask of its checkout.
        let mode = if metadata.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        if metadata.is_dir() {
            if !ignored {
                self.files.push(File {
                    path: relative.clone(),
                    kind: Some(Kind::Folder(true)),
                    mode,
                });
            }
            return self.folder(&real, &format!("{relative}/"));
        }
        if ignored {
            return Ok(());
        }
        self.bytes += metadata.len() + relative.len() as u64;
        let kind = if self.bytes > MAX_MESSAGE_BYTES as u64 {
            let limit = MAX_MESSAGE_BYTES >> 20;
            let advice = "put large files in an image or a mount";
            return Err(Error::new(
                path,
                format_args!("it takes the task over {limit} MiB; {advice}"),
            ));
        } else if metadata.is_symlink() {
            Kind::LinkTarget(utf8(path, &real.read_link().map_err(failed)?)?.into())
        } else if metadata.is_file() {
            Kind::Content(fs::read(&real).map_err(failed)?.into())
        } else {
            return Err(Error::new(path, "it is not a file, a folder or a link"));
        };
        self.files.push(File { path: relative, kind: Some(kind), mode });
        Ok(())
    }
}

fn utf8<'a>(path: &Path, name: &'a Path) -> Result<&'a str, Error> {
    name.to_str().ok_or_else(|| Error::new(path, "its name or target is not UTF-8; rename it"))
}
