//! SandboxFusion's `POST /run_code`, which verl's code reward calls.
//!
//! verl scores 0 for whatever is not an answer: a refusal, a `SandboxError`, or a connection that
//! is silent for too long. It tries again only on 504. So requests queue, the farm's failures are
//! 504, and a response that is late is kept alive with white space.

mod language;
mod program;
mod wire;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures::{StreamExt, stream};
use rollfarm_proto::v1::{EpisodeOptions, Task};
use tokio::time::timeout;
use tonic::{Code, Status};

use self::program::Program;
use crate::api::MAX_REQUEST_BYTES;
use crate::api::auth::{Access, bearer};
use crate::episodes::Farm;
use crate::scheduler::Client;

const DEFAULT_RUN: &str = "run_code";
/// verl bears a silence of the two timeouts and 10 s more.
const HEARTBEAT: Duration = Duration::from_secs(5);
const JSON: &str = "application/json";

/// These check the token themselves, since neither client can send a header.
pub fn routes<S>(farm: Arc<Farm>, access: Arc<Access>) -> Router<S> {
    Router::new()
        .route("/run_code", post(run_code))
        .route("/sandbox-fusion/{token}/run_code", post(run_code))
        .route("/sandbox-fusion/{token}/{settings}/run_code", post(run_code))
        .with_state((farm, access))
}

async fn run_code(
    State((farm, access)): State<(Arc<Farm>, Arc<Access>)>,
    Path(path): Path<HashMap<String, String>>,
    request: Request,
) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|header| bearer(header.as_bytes()));
    let token = path.get("token").map(String::as_bytes).or(header);
    let Some(client) = token.and_then(|token| access.client(token)) else {
        let advice = "post to /sandbox-fusion/TOKEN/run_code, with a client's token\n";
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], advice).into_response();
    };
    let settings = path.get("settings").map_or("", String::as_str);
    let program = match read(farm, client, settings, request.into_body()).await {
        Ok(program) => program,
        Err(refusal) => return at_once(Err(refusal)),
    };
    let silence = program.allowed + HEARTBEAT;
    let mut result = Box::pin(program.run());
    if let Ok(result) = timeout(silence, &mut result).await {
        return at_once(result);
    }
    let rest = stream::unfold(Some(result), async |result| {
        let mut result = result?;
        Some(match timeout(HEARTBEAT, &mut result).await {
            Ok(result) => (json(result), None),
            Err(_) => (b" ".to_vec(), Some(result)),
        })
    });
    let body = stream::iter([b" ".to_vec()]).chain(rest).map(Ok::<_, Infallible>);
    ([(CONTENT_TYPE, JSON)], Body::from_stream(body)).into_response()
}

async fn read(
    farm: Arc<Farm>,
    client: Client,
    settings: &str,
    body: Body,
) -> Result<Program, Status> {
    let settings = parse(settings).map_err(Status::invalid_argument)?;
    let body = to_bytes(body, MAX_REQUEST_BYTES).await.map_err(|error| {
        Status::invalid_argument(format!(
            "cannot read a body of up to {MAX_REQUEST_BYTES} bytes: {error}"
        ))
    })?;
    let request = serde_json::from_slice(&body).map_err(|error| {
        Status::invalid_argument(format!(
            "the body is not a run_code request: {:.500}",
            error.to_string()
        ))
    })?;
    Program::new(farm, client, settings, request)
}

/// Reads `run=NAME,image=NAME,runtime=NAME`.
fn parse(settings: &str) -> Result<(Task, EpisodeOptions), String> {
    let mut task = Task::default();
    let mut options = EpisodeOptions { run: DEFAULT_RUN.into(), ..<_>::default() };
    for setting in settings.split_terminator(',') {
        match setting.split_once('=') {
            Some(("run", run)) => options.run = run.into(),
            Some(("runtime", runtime)) => options.runtime = runtime.into(),
            Some(("image", image)) => task.image = image.into(),
            _ => {
                return Err(format!(
                    "the URL has {setting:.100} in place of run=, image= or runtime="
                ));
            }
        }
    }
    Ok((task, options))
}

fn at_once(result: Result<wire::Response, Status>) -> Response {
    let status = match result.as_ref().map_err(Status::code) {
        Ok(_) => StatusCode::OK,
        Err(Code::InvalidArgument | Code::FailedPrecondition) => StatusCode::UNPROCESSABLE_ENTITY,
        Err(_) => StatusCode::GATEWAY_TIMEOUT,
    };
    (status, [(CONTENT_TYPE, JSON)], json(result)).into_response()
}

fn json(result: Result<wire::Response, Status>) -> Vec<u8> {
    let response = result.unwrap_or_else(|error| {
        // verl does not show the body, and goes on with a score of 0.
        tracing::warn!("run_code could not be answered: {}", error.message());
        wire::Response { message: error.message().into(), ..<_>::default() }
    });
    serde_json::to_vec(&response).unwrap_or_default()
}
