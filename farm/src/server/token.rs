//! Where `serve` gets its token.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::NamedTempFile;

use crate::api::auth::Token;
use crate::config::{self, Config};

/// ROLLFARM_TOKEN, or else what the token file holds, and then also that file. A missing file is
/// made, so the token stays the same across restarts.
pub fn find_or_make(config: &Config) -> anyhow::Result<(Token, Option<PathBuf>)> {
    if let Some(text) = config::token() {
        return Ok((Token::new(&text).context("ROLLFARM_TOKEN is not a token")?, None));
    }
    let default = || config.worker.worker.state_dir.join("token");
    let file = std::path::absolute(config.farm.token_file.clone().unwrap_or_else(default))?;
    let text = match fs::read_to_string(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => make(&file),
        read => read,
    };
    let text = text.with_context(|| {
        format!(
            "cannot keep a token in {}; set `farm.token_file` or ROLLFARM_TOKEN",
            file.display()
        )
    })?;
    let token = Token::new(text.trim_start_matches('\u{feff}').trim())
        .with_context(|| format!("{} does not hold a token", file.display()))?;
    Ok((token, Some(file)))
}

/// If two farms start at once, both get the token of the first.
fn make(file: &Path) -> io::Result<String> {
    let folder = file.parent().unwrap_or(file);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // Its mode is 0600 from the start.
    let mut new = NamedTempFile::new_in(folder)?;
    writeln!(new, "{}", Token::random().reveal())?;
    new.as_file().sync_all()?;
    match new.persist_noclobber(file) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => fs::read_to_string(file),
    }
}
