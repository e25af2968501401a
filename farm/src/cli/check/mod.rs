//! `rollfarm check`: finds tasks whose solution does not score 1, or that pay for doing nothing.

mod report;

use std::process::ExitCode;

use self::report::Checker;
use super::client::Client;
use super::interrupt::Interrupt;
use super::rollout::{self, Attempt, EXIT_PROBLEMS, MAX_ATTEMPTS, Policy, Rollout};
use super::terminal::{self, count, escape};
use crate::config::Config;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How often to try the solution, and how often to do nothing
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_ATTEMPTS))]
    attempts: u32,
    #[command(flatten)]
    rollout: rollout::Args,
}

pub async fn run(args: Args, mut config: Config) -> anyhow::Result<ExitCode> {
    let tasks = args.rollout.load()?;
    let mut attempts = Vec::new();
    for (index, task) in tasks.iter().enumerate() {
        let policies = Policy::oracle(task).into_iter().chain([Policy::Nop]);
        let repeated = policies.flat_map(|policy| (0..args.attempts).map(move |_| policy.clone()));
        attempts.extend(repeated.zip(0..).map(|(policy, number)| Attempt {
            task: index,
            number,
            policy,
        }));
    }
    let options = args.rollout.target.options("check");

    let interrupt = Interrupt::listen()?;
    config.farm.out = None;
    let client = Client::connect(&args.rollout.target, config).await?;
    let runtime = client.runtime(&options).to_owned();
    terminal::note(&format!("Checking {} on {}", count(tasks.len(), "task"), escape(&runtime)));

    let mut checker = Checker::new(&tasks, args.attempts as usize);
    let bar = terminal::progress(attempts.len());
    let concurrency = args.rollout.concurrency();
    let rolled = Rollout { client: &client, tasks: tasks.clone(), options, concurrency }
        .run(attempts, &interrupt.stop, |finished| {
            checker.add(&finished);
            bar.set_message(format!("{} wrong", checker.wrong()));
            bar.inc(1);
        })
        .await;
    bar.finish_and_clear();

    let result = rolled.and(client.flush().await).and(client.close().await);
    let report = checker.report(runtime);
    if args.rollout.json {
        terminal::print_json(&report)?;
    } else if result.is_ok() || bar.position() > 0 {
        terminal::print(report.to_string())?;
    }
    result?;
    let problems = (!report.all_sound()).then_some(EXIT_PROBLEMS.into());
    Ok(interrupt.exit_code().or(problems).unwrap_or(ExitCode::SUCCESS))
}
