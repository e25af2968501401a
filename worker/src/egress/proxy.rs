//! Speaks HTTP proxy on one connection: `CONNECT` tunnels, and plain requests, each checked anew.

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderValue};
use hyper::http::uri::Scheme;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::DuplexStream;
use tokio::net::TcpStream;

use super::gate::{Denial, Gate};
use super::hosts::{Host, Target};

/// Bounds the head of a request or a response.
const MAX_BUFFER: usize = 64 * 1024;
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

type Response = hyper::Response<Either<Incoming, Full<Bytes>>>;
/// Where a granted `CONNECT` waits until hyper lets go of the connection.
type Tunnel = Mutex<Option<(OnUpgrade, TcpStream)>>;

pub async fn serve(gate: &Gate, client: DuplexStream) {
    let tunnel = Tunnel::default();
    let service = hyper::service::service_fn(|request| async {
        Ok::<_, Infallible>(answer(gate, request, &tunnel).await)
    });
    // An error is the client's, and hyper has told it where it could.
    let _ = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .max_buf_size(MAX_BUFFER)
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await;
    if let Some((upgrade, mut server)) = tunnel.into_inner().unwrap_or_else(PoisonError::into_inner)
        && let Ok(client) = upgrade.await
    {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut server).await;
    }
}

async fn answer(gate: &Gate, request: Request<Incoming>, tunnel: &Tunnel) -> Response {
    let Some(target) = target(&request) else {
        let usage = "this is a proxy; send CONNECT HOST:PORT, or a request for an http:// URL";
        return explain(StatusCode::BAD_REQUEST, format!("rollfarm: {usage}"));
    };
    let unreachable = |error: &dyn std::error::Error| {
        explain(StatusCode::BAD_GATEWAY, format!("rollfarm cannot reach {target}: {error}"))
    };
    let server = match gate.dial(&target).await {
        Ok(server) => server,
        Err(Denial::Unreachable(error)) => return unreachable(&error),
        Err(Denial::Refused(why)) => {
            return explain(StatusCode::FORBIDDEN, format!("rollfarm refused {target}: {why}"));
        }
    };
    if request.method() == Method::CONNECT {
        let granted = (hyper::upgrade::on(request), server);
        *tunnel.lock().unwrap_or_else(PoisonError::into_inner) = Some(granted);
        return Response::new(Either::Right(Full::default()));
    }
    relay(request, server).await.unwrap_or_else(|error| unreachable(&error))
}

fn target(request: &Request<Incoming>) -> Option<Target> {
    let uri = request.uri();
    let port = match *request.method() {
        Method::CONNECT => uri.port_u16()?,
        _ if uri.scheme() == Some(&Scheme::HTTP) => uri.port_u16().unwrap_or(80),
        _ => return None,
    };
    Some(Target { host: Host::parse(uri.host()?)?, port })
}

async fn relay(mut request: Request<Incoming>, server: TcpStream) -> hyper::Result<Response> {
    let uri = std::mem::take(request.uri_mut());
    if let Some(path) = uri.path_and_query() {
        *request.uri_mut() = Uri::from(path.clone());
    }
    let headers = request.headers_mut();
    drop_hop_by_hop(headers);
    // The URL is what was checked; the client's own Host could name another site on that address.
    let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    if let Some(host) = host.and_then(|host| HeaderValue::from_str(host).ok()) {
        headers.insert(HOST, host);
    }
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .max_buf_size(MAX_BUFFER)
        .preserve_header_case(true)
        .title_case_headers(true)
        .handshake(TokioIo::new(server))
        .await?;
    // It ends when the response has been read or dropped.
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await?;
    drop_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Either::Left))
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// Puts the message in the status line too: that is all most clients show of a refused tunnel.
fn explain(status: StatusCode, message: String) -> Response {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    if let Ok(reason) = ReasonPhrase::try_from(message) {
        response.extensions_mut().insert(reason);
    }
    response
}
