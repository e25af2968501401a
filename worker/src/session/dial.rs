//! Connects to a farm, over TCP or a Unix socket.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(40);
const STREAM_WINDOW: u32 = 2 << 20;
/// Far above a stream's, so that streams which nobody reads do not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// Connects to the farm at `http://HOST:PORT`, `HOST:PORT` or `unix:PATH`.
pub async fn dial(url: &str) -> anyhow::Result<Channel> {
    Address::parse(url)?.connect().await.with_context(|| format!("cannot reach a farm at {url}"))
}

pub(super) struct Address {
    endpoint: Endpoint,
    socket: Option<PathBuf>,
}

impl Address {
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        let socket = url.strip_prefix("unix://").or_else(|| url.strip_prefix("unix:"));
        let uri = match (socket, url.split_once("://")) {
            (Some(_), _) => "http://localhost".to_owned(),
            (None, Some(("http", _))) => url.to_owned(),
            (None, None) => format!("http://{url}"),
            (None, Some((scheme, _))) => {
                bail!("farm URL `{url}`: {scheme} is not supported; use http://HOST:PORT")
            }
        };
        let endpoint = Endpoint::from_shared(uri)
            .with_context(|| format!("farm URL `{url}`: expected http://HOST:PORT or unix:PATH"))?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        Ok(Self { endpoint, socket: socket.map(PathBuf::from) })
    }

    pub async fn connect(&self) -> Result<Channel, tonic::transport::Error> {
        let Some(socket) = self.socket.clone() else {
            return self.endpoint.connect().await;
        };
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        self.endpoint.connect_with_connector(connector).await
    }
}
