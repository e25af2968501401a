//! The HTTP port: `/metrics` for Prometheus, and `/healthz` for probes.

pub mod metrics;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;

use crate::api::auth::Token;
use crate::episodes::Farm;

/// Histograms hold their samples until they are folded in, whether or not anybody scrapes them.
const FOLD_EVERY: Duration = Duration::from_secs(5);

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, farm: Arc<Farm>, token: Token, all: PrometheusHandle) {
    let routes = Router::new()
        .route("/metrics", get(scrape))
        .layer(from_fn_with_state(token, authorize))
        // After the layer, and so open: probes carry no token, and it tells them nothing more.
        .route("/healthz", get(async || "ok\n"))
        .with_state((farm, all.clone()));
    let upkeep = async {
        loop {
            tokio::time::sleep(FOLD_EVERY).await;
            all.run_upkeep();
        }
    };
    tokio::select! {
        Err(error) = axum::serve(listener, routes) => tracing::error!("the HTTP port failed: {error}"),
        () = upkeep => {}
    }
}

async fn authorize(State(token): State<Token>, request: Request, next: Next) -> Response {
    if token.is_in(request.headers().get(AUTHORIZATION).map(|value| value.as_bytes())) {
        return next.run(request).await;
    }
    let advice = "send the farm's token as `Authorization: Bearer TOKEN`\n";
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], advice).into_response()
}

async fn scrape(State((farm, all)): State<(Arc<Farm>, PrometheusHandle)>) -> impl IntoResponse {
    metrics::count(&farm.census());
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], all.render())
}
