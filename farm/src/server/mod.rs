//! A farm on its listeners, from start to shutdown.

mod grpc;
mod own_worker;
mod private;
mod socket;
pub mod token;

use std::sync::Arc;
use std::time::Duration;

use rollfarm_proto::v1::farm_server::FarmServer;
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

pub use self::own_worker::OwnWorker;
pub use self::private::Private;
use crate::api::auth::{Gate, Token};
use crate::config::Config;
use crate::episodes::{Ending, Farm};
use crate::{api, http};

/// A connection that has been idle this long is probed, so that a dead machine's calls are dropped.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
const TCP_PROBE_EVERY: Duration = Duration::from_secs(5);

/// How long the last responses have to reach their clients at shutdown.
const LAST_RESPONSES: Duration = Duration::from_millis(500);

pub enum Listeners {
    Tcp {
        grpc: TcpListener,
        http: TcpListener,
        token: Token,
    },
    /// Whoever can reach the socket may use the farm.
    Unix(UnixListener),
}

pub struct Server {
    farm: Arc<Farm>,
    health: HealthReporter,
    /// Lets in the worker that this server starts, and no worker that another has left behind.
    own_token: Token,
    stop: CancellationToken,
    grpc: AbortOnDropHandle<()>,
    http: Option<AbortOnDropHandle<()>>,
}

impl Server {
    pub async fn start(config: Config, listeners: Listeners) -> anyhow::Result<Self> {
        let (own_token, stop) = (Token::random(), CancellationToken::new());
        match listeners {
            Listeners::Unix(listener) => {
                let farm = Farm::start(config).await?;
                let (connections, gates) =
                    (UnixListenerStream::new(listener), (Gate::Open, Gate::Open));
                let (grpc, health) =
                    grpc::server(connections, farm.clone(), gates, stop.clone()).await?;
                Ok(Self { farm, health, own_token, stop, grpc: spawn(grpc), http: None })
            }
            Listeners::Tcp { grpc, http, token } => {
                let metrics = http::metrics::install()?;
                let farm = Farm::start(config).await?;
                let connections = TcpIncoming::from(grpc)
                    .with_nodelay(Some(true))
                    .with_keepalive(Some(TCP_KEEPALIVE))
                    .with_keepalive_interval(Some(TCP_PROBE_EVERY));
                let workers = Gate::Workers { any: token.clone(), own: own_token.clone() };
                let gates = (Gate::Clients(token.clone()), workers);
                let (grpc, health) =
                    grpc::server(connections, farm.clone(), gates, stop.clone()).await?;
                let http = Some(spawn(http::serve(http, farm.clone(), token, metrics)));
                Ok(Self { farm, health, own_token, stop, grpc: spawn(grpc), http })
            }
        }
    }

    /// The runtime of an episode that names none, if that is known yet.
    pub fn default_runtime(&self) -> Option<String> {
        self.farm.default_runtime().map(|runtime| runtime.to_string())
    }

    /// Gives every episode its outcome, has `stop_worker` stop a worker that is ours to stop, and
    /// returns once the records are whole.
    pub async fn shutdown(self, stop_worker: impl Future<Output = ()>) -> anyhow::Result<()> {
        self.health.set_service_status("", ServingStatus::NotServing).await;
        self.health.set_not_serving::<FarmServer<api::Service>>().await;
        // A private farm stops because its one client has finished with it.
        let private = self.http.is_none();
        self.farm.stop(if private { Ending::Cancel } else { Ending::FarmStopped }).await;
        let records = async {
            let Some(recorder) = self.farm.recorder() else { return Ok(()) };
            recorder.close().await
        };
        let (records, ()) = tokio::join!(biased; records, stop_worker);
        self.farm.lose_workers(|_| true);
        self.stop.cancel();
        if !private {
            let _ = tokio::time::timeout(LAST_RESPONSES, self.grpc).await;
        }
        Ok(records?)
    }
}

fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}
