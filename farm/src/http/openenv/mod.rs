//! OpenEnv's WebSocket protocol. A connection plays a Gymnasium environment or a task.

mod gym;
mod raw;
mod sandbox;
mod session;
mod task;

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Path, WebSocketUpgrade};
use axum::routing::get;
use axum::{Extension, Router};
use serde_json::json;

use self::sandbox::Api;
use self::session::Session;
use crate::episodes::Farm;
use crate::scheduler::Client;

const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// Sent before the last one was answered. OpenEnv's own client sends none.
const MAX_EARLY_MESSAGES: usize = 8;

/// They expect the request to have its [`Client`].
pub fn routes<S: Clone + Send + Sync + 'static>(farm: Arc<Farm>) -> Router<S> {
    let connect = move |env: Option<Path<String>>,
                        Extension(client): Extension<Client>,
                        upgrade: WebSocketUpgrade| {
        let session = Session::new(Api::new(farm, client), env.map(|Path(env)| env));
        let upgrade = upgrade.max_message_size(MAX_MESSAGE_BYTES);
        async { upgrade.on_upgrade(|socket| converse(socket, session)) }
    };
    Router::new().route("/ws", get(connect.clone())).route("/gym/{env}/ws", get(connect))
}

/// What a client is told in place of a result.
struct Problem {
    code: &'static str,
    message: String,
}

impl Problem {
    fn invalid(message: impl ToString) -> Self {
        Self { code: "VALIDATION_ERROR", message: message.to_string() }
    }

    fn failed(message: impl ToString) -> Self {
        Self { code: "EXECUTION_ERROR", message: message.to_string() }
    }
}

impl From<tonic::Status> for Problem {
    fn from(status: tonic::Status) -> Self {
        let code = match status.code() {
            tonic::Code::InvalidArgument | tonic::Code::FailedPrecondition => "VALIDATION_ERROR",
            tonic::Code::ResourceExhausted => "CAPACITY_REACHED",
            _ => "SESSION_ERROR",
        };
        Self { code, message: status.message().into() }
    }
}

async fn converse(mut socket: WebSocket, mut session: Session) {
    talk(&mut socket, &mut session).await;
    session.close().await;
    let _ = socket.send(Message::Close(None)).await;
}

/// Returns when either side is done.
async fn talk(socket: &mut WebSocket, session: &mut Session) -> Option<()> {
    let mut early = VecDeque::new();
    loop {
        let message = match early.pop_front() {
            Some(message) => message,
            None => next(socket).await?,
        };
        let mut answer = pin!(session.answer(&message));
        // Reading answers the client's pings, and shows when it has gone.
        let answer = loop {
            tokio::select! {
                biased;
                answer = &mut answer => break answer,
                message = next(socket), if early.len() < MAX_EARLY_MESSAGES => {
                    early.push_back(message?);
                }
            }
        };
        let text = answer.transpose()?.unwrap_or_else(|Problem { code, message }| {
            json!({ "type": "error", "data": { "message": message, "code": code } }).to_string()
        });
        socket.send(Message::text(text)).await.ok()?;
    }
}

async fn next(socket: &mut WebSocket) -> Option<bytes::Bytes> {
    loop {
        match socket.recv().await?.ok()? {
            Message::Close(_) => return None,
            Message::Ping(_) | Message::Pong(_) => {}
            data => return Some(data.into_data()),
        }
    }
}
