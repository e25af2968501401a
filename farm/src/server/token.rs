//! Where `serve` gets its tokens.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::NamedTempFile;

use crate::api::auth::{Access, Token};
use crate::config::{self, Config};
use crate::scheduler::Client;

/// Every token, and the file that holds the farm's own if that is not ROLLFARM_TOKEN. A missing
/// file is made, so a token stays the same across restarts.
pub fn find_or_make(config: &Config) -> anyhow::Result<(Access, Option<PathBuf>)> {
    let (own, own_file) = match config::token() {
        Some(text) => (Token::new(&text).context("ROLLFARM_TOKEN is not a token")?, None),
        None => {
            let default = || config.worker.worker.state_dir.join("token");
            let file = std::path::absolute(config.farm.token_file.clone().unwrap_or_else(default))?;
            (read(&file, "`farm.token_file` or ROLLFARM_TOKEN")?, Some(file))
        }
    };
    let mut access = Access { clients: vec![(Client::OPERATOR.into(), own.clone())], workers: own };
    let unique = |access: &Access, file: &Path, key: &str| {
        let token = read(&std::path::absolute(file)?, key)?;
        let is_taken = access.client(token.reveal().as_bytes()).is_some();
        ensure!(!is_taken, "{key} holds the token of another; give each a token of its own");
        Ok(token)
    };
    for (name, terms) in &config.clients {
        if let Some(file) = &terms.token_file {
            let token = unique(&access, file, &format!("`clients.{name}.token_file`"))?;
            access.clients.push((name.as_str().into(), token));
        }
    }
    if let Some(file) = &config.farm.worker_token_file {
        access.workers = unique(&access, file, "`farm.worker_token_file`")?;
    }
    Ok((access, own_file))
}

fn read(file: &Path, key: &str) -> anyhow::Result<Token> {
    let text = match fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => make(file),
        read => read,
    };
    let text =
        text.with_context(|| format!("cannot keep a token in {}; set {key}", file.display()))?;
    Token::new(text.trim_start_matches('\u{feff}').trim())
        .with_context(|| format!("{} does not hold a token", file.display()))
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
