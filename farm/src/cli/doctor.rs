//! `rollfarm doctor`: says which runtimes work on this machine, and how to fix the others.

use std::io::{self, Write};
use std::process::ExitCode;

use rollfarm_worker::doctor::{self, Check, Isolation, Report};

use crate::config::Config;

#[derive(clap::Args)]
pub struct Args {
    /// Try only this runtime, and check its limits, isolation, shell and snapshots
    #[arg(long, value_name = "NAME")]
    runtime: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args, config: Config) -> anyhow::Result<ExitCode> {
    let mut config = config.worker;
    if let Some(runtime) = &args.runtime {
        config.worker.runtimes = vec![runtime.clone()];
    }
    let mut report = doctor::examine(&config, args.runtime.is_some()).await?;
    report.default = report.default.filter(|_| args.runtime.is_none());
    let mut out = io::stdout().lock();
    match args.json {
        true => writeln!(out, "{}", serde_json::to_string(&report)?)?,
        false => print(&report, &mut out)?,
    }
    let works = report.runtimes.iter().any(|runtime| runtime.works);
    Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(report: &Report, out: &mut impl Write) -> io::Result<()> {
    for runtime in &report.runtimes {
        let (name, error) = (runtime.name, runtime.error.as_deref().unwrap_or_default());
        let Some(isolation) = &runtime.isolation else {
            // The error's own first words say what the heading does.
            let why = error.split_once(" does not work here: ").map_or(error, |(_, why)| why);
            writeln!(out, "{name}: does not work\n  {why}")?;
            continue;
        };
        let default = if report.default == Some(name) { ", and is the default" } else { "" };
        let verdict = if runtime.works { "works" } else { "starts, but fails a check" };
        writeln!(out, "{name}: {verdict}{default}")?;
        for line in describe(isolation) {
            writeln!(out, "  {line}")?;
        }
        for Check { name, error } in &runtime.checks {
            match error {
                None => writeln!(out, "  ok      {name}")?,
                Some(error) => writeln!(out, "  FAILED  {name}\n          {error}")?,
            }
        }
    }
    Ok(())
}

fn describe(isolation: &Isolation) -> Vec<String> {
    if isolation.wasi {
        return isolation.notes.clone();
    }
    let users = match (isolation.many_users, isolation.shifted_ids) {
        (true, true) => "sandboxes have users of their own, with ids shifted away from the host's",
        (true, false) => "sandboxes have users of their own, with the host's ids: root is uid 0",
        (false, _) => "sandboxes have one user, so `su` and `chown` fail",
    };
    let limits = match isolation.cgroup_version {
        Some(version) => format!("limits are held by cgroup v{version}"),
        None => "limits are held by polling".into(),
    };
    let emulated =
        isolation.emulated.then(|| "emulated: for tests, and no security boundary".into());
    [users.into(), limits].into_iter().chain(emulated).chain(isolation.notes.clone()).collect()
}
