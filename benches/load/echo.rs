//! The baseline: tonic alone, with no token, no episodes, no workers and no records.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;

use axum::http;
use rollfarm_proto::v1::{StepRequest, StepResponse, step_response};
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response};
use tonic_prost::ProstCodec;
use tower::service_fn;

pub async fn serve(address: SocketAddr) -> anyhow::Result<()> {
    let connections = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    println!("listening");
    let service = service_fn(|request: http::Request<Body>| async {
        let step = service_fn(|request: Request<StepRequest>| {
            let observation = super::echoed(request.into_inner().action);
            let result = Some(step_response::Result::Observation(observation));
            ready(Ok(Response::new(StepResponse { result })))
        });
        Ok::<_, Infallible>(Grpc::new(ProstCodec::default()).unary(step, request).await)
    });
    Ok(Server::builder().serve_with_incoming(service, connections).await?)
}
