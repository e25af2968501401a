//! Finds out whether a `runsc` is new enough.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::process::Command;

/// Older ones lack mount namespaces, or `statx`.
const OLDEST: u32 = 20240729;
const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
const HOW_TO_GET: &str = "On Debian 12, run `apt-get install -t bookworm-backports runsc`; \
     elsewhere, follow https://gvisor.dev/docs/user_guide/install/. gvisor.runsc names the program";

/// Returns the date of its release, as in 20240729.
pub async fn check(program: &Path) -> anyhow::Result<u32> {
    let name = program.display();
    let mut command = Command::new(program);
    command.arg("--version").stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(VERSION_TIMEOUT, command.output()).await;
    let output = match output.with_context(|| format!("`{name} --version` does not end"))? {
        Ok(output) => output.stdout,
        Err(error) => bail!("cannot run `{name}`: {error}. {HOW_TO_GET}"),
    };
    match release(&String::from_utf8_lossy(&output)) {
        Some(release) if release >= OLDEST => Ok(release),
        Some(release) => {
            bail!("`{name}` is {release}, and must be {OLDEST} or newer. {HOW_TO_GET}")
        }
        None => bail!("`{name} --version` names no release of gVisor. {HOW_TO_GET}"),
    }
}

fn release(version: &str) -> Option<u32> {
    let mut numbers = version.lines().next()?.split(|c: char| !c.is_ascii_digit());
    numbers.find(|number| number.len() == 8 && number.starts_with("20"))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_read_as_debian_and_gvisor_write_it() {
        assert_eq!(release("runsc version 0.0~20221219.0\nspec: 1.0.2-dev\n"), Some(20221219));
        assert_eq!(release("runsc version release-20250106.0-12-g1234567\n"), Some(20250106));
        assert_eq!(release("runsc version VERSION_MISSING\nspec: 20990101\n"), None);
    }
}
