//! The gRPC services on one listener, and how their connections are tuned.

use std::sync::Arc;
use std::time::Duration;

use axum::http::Request;
use futures::StreamExt;
use futures::TryStreamExt;
use rollfarm_proto::v1::farm_server::FarmServer;
use rollfarm_proto::worker::dispatch_server::DispatchServer;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::Server;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower::util::MapRequestLayer;

use crate::api::auth::Gate;
use crate::config::MAX_MESSAGE_BYTES;
use crate::connections::Connections;
use crate::episodes::Farm;
use crate::{api, dispatch};

const STREAM_WINDOW: u32 = 4 << 20;

/// As large as HTTP/2 allows, so that streams whose readers have stalled leave room for the rest.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

const MAX_FRAME_BYTES: u32 = 1 << 20;

/// A trainer that is interrupted cancels thousands of calls at once, which the library's default
/// takes for an attack.
const MAX_RESET_STREAMS: usize = 1 << 20;

const PING_EVERY: Duration = Duration::from_secs(60);

/// Long, because a blocking client answers only while it is in a call.
const PING_PATIENCE: Duration = Duration::from_secs(300);

/// The calls that take the end of their requests for the end of some bytes.
const BYTE_STREAMS: [&str; 3] = ["/StreamStep", "/Forward", "/Pipe"];

/// Returns the server, which runs until `stop` and the end of its last connection.
pub fn server(
    connections: Connections,
    farm: Arc<Farm>,
    (clients, workers): (Gate, Gate),
    health: HealthReporter,
    stop: CancellationToken,
) -> anyhow::Result<impl Future<Output = ()> + Send + 'static> {
    let health_service = HealthServer::new(HealthService::from_health_reporter(health));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(rollfarm_proto::v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let api = FarmServer::new(api::Service { farm: farm.clone() })
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let dispatch = DispatchServer::new(dispatch::Service::new(farm))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let router = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME_BYTES)
        .http2_max_pending_accept_reset_streams(Some(MAX_RESET_STREAMS))
        .http2_max_local_error_reset_streams(Some(MAX_RESET_STREAMS))
        .http2_keepalive_interval(Some(PING_EVERY))
        .http2_keepalive_timeout(Some(PING_PATIENCE))
        .layer(MapRequestLayer::new(tell_reset_from_end))
        .add_service(health_service)
        .add_service(InterceptedService::new(reflection().build_v1()?, clients.clone()))
        .add_service(InterceptedService::new(reflection().build_v1alpha()?, clients.clone()))
        .add_service(InterceptedService::new(api, clients))
        .add_service(InterceptedService::new(dispatch, workers));
    let connections = connections.map(std::io::Result::Ok);
    let serving = router.serve_with_incoming_shutdown(connections, stop.cancelled_owned());
    Ok(async {
        if let Err(error) = serving.await {
            tracing::error!("the gRPC port failed: {error}");
        }
    })
}

/// tonic reports a cancelled request stream as one that has ended, and a program would then take
/// half of its input for all of it.
fn tell_reset_from_end(request: Request<Body>) -> Request<Body> {
    if !BYTE_STREAMS.iter().any(|call| request.uri().path().ends_with(call)) {
        return request;
    }
    request.map(|body| {
        let data = axum::body::Body::new(body).into_data_stream();
        let data = data.map_err(|error| Status::aborted(error.to_string()));
        Body::new(axum::body::Body::from_stream(data))
    })
}
