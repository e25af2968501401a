//! A program of the host, and the files that it needs in order to run.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::Command;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A user's PATH often lacks these.
const SYSTEM_PATH: [&str; 2] = ["/usr/sbin", "/sbin"];

#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
    /// The first line that `--version` prints.
    pub version: String,
    /// With the dynamic loader.
    pub libraries: BTreeSet<PathBuf>,
    /// Changes when the program does.
    pub identity: String,
}

/// Takes a path, or a name on PATH.
pub fn find(name: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(SYSTEM_PATH.map(Into::into));
    let mut places = folders.map(|folder| folder.join(name));
    let found =
        if name.components().count() > 1 { name.into() } else { places.find(|p| p.is_file())? };
    found.canonicalize().ok().filter(|path| path.is_file())
}

/// What a command prints, if it succeeds.
pub async fn output(command: &mut Command) -> anyhow::Result<String> {
    let name = command.as_std().get_program().display().to_string();
    let ran = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let ran = tokio::time::timeout(ANSWER_TIMEOUT, ran).await.context(format!("{name} hangs"))?;
    let ran = ran.context(format!("cannot run {name}"))?;
    let stderr = String::from_utf8_lossy(&ran.stderr);
    ensure!(ran.status.success(), "{name} ended with {}: {:?}", ran.status, stderr.trim());
    Ok(String::from_utf8_lossy(&ran.stdout).into())
}

impl Program {
    pub async fn examine(path: PathBuf) -> anyhow::Result<Self> {
        let version = output(Command::new(&path).arg("--version")).await?;
        // As `ldd` does. A static program prints its version again.
        let mut trace = Command::new(&path);
        let trace = output(trace.arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1")).await?;
        let file = path.metadata()?;
        Ok(Self {
            version: version.lines().next().unwrap_or_default().into(),
            libraries: libraries(&trace),
            identity: format!("{path:?} {} {} {}", file.ino(), file.len(), file.ctime()),
            path,
        })
    }

    /// Its major and minor version.
    pub fn release(&self) -> Option<(u32, u32)> {
        self.version.split_whitespace().find_map(|word| {
            let mut numbers = word.trim_start_matches('v').split('.').map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        })
    }
}

fn libraries(trace: &str) -> BTreeSet<PathBuf> {
    let lines = trace.lines().filter_map(|line| Some(line.rsplit_once(" (0x")?.0.trim()));
    let paths = lines.map(|line| line.split_once(" => ").map_or(line, |(_, path)| path));
    paths.filter(|path| path.starts_with('/')).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_gives_the_libraries_and_the_loader() {
        let trace = "\tlinux-vdso.so.1 (0x00007f)\n\tlibc.so.6 => /my libs/libc.so.6 (0x00007f)\n\
                     \t/lib64/ld-linux-x86-64.so.2 (0x00007f)\n";
        let expected = ["/lib64/ld-linux-x86-64.so.2", "/my libs/libc.so.6"].map(PathBuf::from);
        assert_eq!(libraries(trace), expected.into());
        assert!(libraries("Firecracker v1.16.1\n").is_empty());
    }
}
