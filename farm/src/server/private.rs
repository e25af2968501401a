//! A farm and its worker inside one process, for one client.

use anyhow::{Context, anyhow};
use rollfarm_worker::{OnLoss, Signals};
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

use super::Server;
use super::socket::Socket;
use crate::config::Config;
use crate::isolation::FOR_UNTRUSTED;

pub struct Private {
    server: Server,
    socket: Socket,
    worker: JoinHandle<anyhow::Result<()>>,
    stop_worker: DropGuard,
}

impl Private {
    /// Returns once the worker has joined.
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        let mut settings = config.worker.clone();
        if let Some(runtime) = &config.farm.runtime
            && settings.worker.runtimes.is_empty()
        {
            settings.worker.runtimes = starting_with(runtime);
        }
        let (socket, listener) = Socket::bind(&settings.worker.state_dir, None)?;
        let mut server = Server::start(config, None).await?;
        server.serve_socket(listener)?;
        let (url, token, farm) =
            (socket.url.clone(), server.own_token.clone(), server.farm.clone());
        let signals = Signals::default();
        let stop_worker = signals.stop.clone().drop_guard();
        let mut worker = tokio::spawn(async move {
            let token = Some(token.reveal());
            let result = rollfarm_worker::run(settings, &url, token, OnLoss::Redial, signals).await;
            farm.lose_workers(|_| true);
            result
        });
        let failure = tokio::select! {
            () = server.farm.first_worker() => None,
            result = &mut worker => Some(result?.err().unwrap_or_else(|| anyhow!("it stopped"))),
        };
        match failure {
            None => Ok(Self { server, socket, worker, stop_worker }),
            Some(error) => server.shutdown(async {}).await.and(Err(error)),
        }
    }

    /// `unix:PATH`.
    pub fn url(&self) -> &str {
        &self.socket.url
    }

    /// Returns once the records are whole and nothing of the farm is left.
    pub async fn shutdown(self) -> anyhow::Result<()> {
        let mut stopped = Ok(Ok(()));
        let stop_worker = async {
            drop(self.stop_worker);
            stopped = self.worker.await;
        };
        self.server.shutdown(stop_worker).await?;
        stopped?.context("the worker failed")
    }
}

/// All runtimes. A worker tries its first before it joins, and should not start Docker for a client
/// that wants something else.
fn starting_with(first: &str) -> Vec<String> {
    let mut names: Vec<String> = rollfarm_worker::runtime::names().map(Into::into).collect();
    // Trying a virtual machine would make a disk of an image that the tasks may not use.
    names.sort_by_key(|name| name != first || name == FOR_UNTRUSTED);
    names
}
