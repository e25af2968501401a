//! `rollfarm worker`: keeps this machine's slots for a farm.

use std::process::ExitCode;

use rollfarm_worker::OnLoss;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::config::{self, Config};

#[derive(clap::Args)]
pub struct Args {
    /// The farm, as http://HOST:PORT. Its token comes from ROLLFARM_TOKEN
    #[arg(long, env = "ROLLFARM_URL", hide_env_values = true)]
    url: String,
    /// Exit once the farm has been gone for the grace period, in place of waiting for it
    #[arg(long, hide = true)]
    exit_with_farm: bool,
}

pub async fn run(args: Args, config: Config) -> anyhow::Result<ExitCode> {
    let shutdown = CancellationToken::new();
    let (signal, stop) = (stop_signal()?, shutdown.clone());
    tokio::spawn(async move {
        signal.await;
        stop.cancel();
    });
    let on_loss = if args.exit_with_farm { OnLoss::Exit } else { OnLoss::Redial };
    let token = config::token();
    rollfarm_worker::run(config.worker, &args.url, token.as_deref(), on_loss, shutdown).await?;
    Ok(ExitCode::SUCCESS)
}

/// Catches SIGTERM and SIGINT from now on, and finishes at the first of them.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
