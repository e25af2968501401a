//! Connections to a TCP port, with TLS if the farm has a certificate.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::StreamExt;
use futures::stream::BoxStream;
use rollfarm_worker::config::{Tls, read_pem};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::transport::server::{Connected, TcpIncoming};

/// A connection that has been idle this long is probed, so that a dead machine's calls are dropped.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
const TCP_PROBE_EVERY: Duration = Duration::from_secs(5);

/// An error from `accept`, such as running out of descriptors, would otherwise be met again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_HANDSHAKES: usize = 4096;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub type Connection = Box<dyn Io>;
pub type Connections = BoxStream<'static, Connection>;

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

/// `None` for a farm that has no certificate.
pub fn load(tls: &Tls) -> anyhow::Result<Option<ServerConfig>> {
    let (cert_file, key_file) = match (&tls.cert_file, &tls.key_file) {
        (None, None) => return Ok(None),
        (Some(cert_file), Some(key_file)) => (cert_file, key_file),
        _ => bail!("set both `tls.cert_file` and `tls.key_file`, or neither"),
    };
    let pem = read_pem(cert_file, "tls.cert_file")?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&pem).map_while(Result::ok).collect();
    ensure!(
        !chain.is_empty(),
        "`tls.cert_file`, {}, holds no certificate in PEM",
        cert_file.display()
    );
    let key =
        PrivateKeyDer::from_pem_slice(&read_pem(key_file, "tls.key_file")?).with_context(|| {
            format!("`tls.key_file`, {}, holds no unencrypted key in PEM", key_file.display())
        })?;
    #[expect(deprecated, reason = "the clients in this program use ring, and one library will do")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
    let config = config.with_single_cert(chain, key);
    config.map(Some).context("`tls.key_file` does not go with `tls.cert_file`")
}

/// `protocol` is what the port speaks, by its name in ALPN.
pub fn over_tcp(listener: TcpListener, tls: Option<&ServerConfig>, protocol: &str) -> Connections {
    let sockets = TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(TCP_KEEPALIVE))
        .with_keepalive_interval(Some(TCP_PROBE_EVERY));
    let sockets = accepted(sockets);
    let Some(mut config) = tls.cloned() else { return sockets };
    config.alpn_protocols = vec![protocol.into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let handshakes = sockets.map(move |socket| timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)));
    let secured = handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(async |handshake| {
        let secured = handshake.ok()?.inspect_err(|error| tracing::debug!("no TLS: {error}"));
        Some(Box::new(secured.ok()?) as Connection)
    });
    secured.boxed()
}

pub fn accepted<T: Io + 'static>(
    sockets: impl futures::Stream<Item = io::Result<T>> + Send + 'static,
) -> Connections {
    let sockets = sockets.filter_map(async |socket| {
        if let Err(error) = &socket {
            tracing::warn!("cannot accept a connection: {error}");
            sleep(ACCEPT_PAUSE).await;
        }
        Some(Box::new(socket.ok()?) as Connection)
    });
    sockets.boxed()
}
