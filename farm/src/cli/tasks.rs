//! `rollfarm tasks`: hands tasks to the Python client, so that there is one parser.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::anyhow;
use prost::Message;
use rollfarm_proto::v1::Task;

use super::terminal;

#[derive(clap::Args)]
pub struct Args {
    path: PathBuf,
}

/// Writes length-delimited `rollfarm.v1.Task` messages to stdout.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    for task in load(&args.path)? {
        terminal::print(task.encode_length_delimited_to_vec())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The tasks that a command's TASKS argument names.
pub fn load(path: &Path) -> anyhow::Result<Vec<Task>> {
    if path == Path::new("samples") && !path.exists() {
        return Ok(crate::tasks::samples());
    }
    crate::tasks::load(path).map_err(shown)
}

/// A loader's error, which may quote the file.
pub fn shown(error: impl Into<anyhow::Error>) -> anyhow::Error {
    anyhow!("{}", terminal::indent("", &format!("{:#}", error.into())).trim_end())
}
