//! Connects to a farm, over TCP or a Unix socket.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::config::{Tls, read_pem};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(40);
const STREAM_WINDOW: u32 = 2 << 20;
/// Far above a stream's, so that streams which nobody reads do not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// Connects to the farm at `https://HOST:PORT`, `http://HOST:PORT`, `HOST:PORT` or `unix:PATH`.
pub async fn dial(url: &str, tls: &Tls) -> anyhow::Result<Channel> {
    Address::parse(url, tls)?
        .connect()
        .await
        .with_context(|| format!("cannot reach a farm at {url}"))
}

pub(super) struct Address {
    endpoint: Endpoint,
    socket: Option<PathBuf>,
}

impl Address {
    pub fn parse(url: &str, tls: &Tls) -> anyhow::Result<Self> {
        let socket = url.strip_prefix("unix://").or_else(|| url.strip_prefix("unix:"));
        let uri = match (socket, url.split_once("://")) {
            (Some(_), _) => "http://localhost".to_owned(),
            (None, Some(("http" | "https", _))) => url.to_owned(),
            (None, None) => format!("http://{url}"),
            (None, Some((scheme, _))) => {
                bail!("farm URL `{url}`: {scheme} is not supported; use http:// or https://")
            }
        };
        let mut endpoint = Endpoint::from_shared(uri)
            .with_context(|| format!("farm URL `{url}`: expected http://HOST:PORT or unix:PATH"))?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        if url.starts_with("https://") {
            endpoint = endpoint.tls_config(trust(tls)?).context("cannot set up TLS")?;
        }
        Ok(Self { endpoint, socket: socket.map(PathBuf::from) })
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        let Some(socket) = self.socket.clone() else {
            return self.endpoint.connect().await.map_err(explain);
        };
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(TokioIo::new) }
        });
        self.endpoint.connect_with_connector(connector).await.map_err(explain)
    }
}

/// Keeps only the first cause, which tonic's layers repeat, and adds the fix for a certificate.
fn explain(error: tonic::transport::Error) -> anyhow::Error {
    let cause = anyhow::Error::from(error).root_cause().to_string();
    if cause.contains("CaUsedAsEndEntity") {
        anyhow!(
            "the farm's certificate is marked as an authority's, as `openssl req -x509` does by \
             default; make it again with `-addext basicConstraints=critical,CA:FALSE`"
        )
    } else if cause.contains("invalid peer certificate") {
        anyhow!(
            "{cause}; it must name that host, and be signed by ROLLFARM_TLS_CA_FILE or the \
             system's roots"
        )
    } else {
        anyhow!(cause)
    }
}

fn trust(tls: &Tls) -> anyhow::Result<ClientTlsConfig> {
    let config = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
    let Some(file) = &tls.ca_file else { return Ok(config.with_native_roots()) };
    let pem = read_pem(file, "tls.ca_file")?;
    let has_one = String::from_utf8_lossy(&pem).contains("-----BEGIN CERTIFICATE-----");
    ensure!(has_one, "`tls.ca_file`, {}, holds no certificate in PEM", file.display());
    Ok(config.ca_certificate(Certificate::from_pem(pem)))
}
