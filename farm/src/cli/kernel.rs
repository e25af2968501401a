//! `rollfarm kernel`: prepares the kernel that the runtime `microvm` boots.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use rollfarm_worker::runtime::{Kernel, KernelSource};

use crate::config::Config;

#[derive(clap::Args)]
pub struct Args {
    /// A kernel's .deb, vmlinuz or vmlinux [default: Debian's cloud kernel, fetched with apt]
    file: Option<PathBuf>,
    /// Its modules [default: lib/modules/RELEASE, beside the folder that holds FILE]
    #[arg(long, value_name = "DIR", requires = "file")]
    modules: Option<PathBuf>,
}

pub fn run(Args { file, modules }: Args, config: &Config) -> anyhow::Result<ExitCode> {
    let source = file.map_or(KernelSource::Apt, |path| KernelSource::File { path, modules });
    let kernel = Kernel::prepare(&config.worker.worker.state_dir, &source)?;
    writeln!(io::stdout(), "microvm will boot Linux {}", kernel.release)?;
    Ok(ExitCode::SUCCESS)
}
