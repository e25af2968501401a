//! The bearer token that every TCP port asks for.

use std::sync::Arc;

use anyhow::ensure;
use subtle::ConstantTimeEq;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::dispatch::OwnWorker;

#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    pub fn new(text: &str) -> anyhow::Result<Self> {
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token is one word of printable ASCII"
        );
        Ok(Self(text.into()))
    }

    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 24]>()).into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Whether an `authorization` header carries this token. Only its length shows in the timing.
    pub fn is_in(&self, header: Option<&[u8]>) -> bool {
        header.and_then(|header| header.split_at_checked("Bearer ".len())).is_some_and(
            |(scheme, token)| {
                scheme.eq_ignore_ascii_case(b"Bearer ") && token.ct_eq(self.0.as_bytes()).into()
            },
        )
    }
}

/// Who may call a gRPC service.
#[derive(Clone)]
pub enum Gate {
    /// The permissions of a Unix socket's folder have already decided.
    Open,
    Clients(Token),
    /// Workers, of which the one that `serve` started has a token of its own.
    Workers {
        any: Token,
        own: Token,
    },
}

impl Interceptor for Gate {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").map(|value| value.as_bytes());
        match self {
            Self::Open => {}
            Self::Clients(token) | Self::Workers { any: token, .. } if token.is_in(header) => {}
            Self::Workers { own, .. } if own.is_in(header) => {
                request.extensions_mut().insert(OwnWorker);
            }
            _ if header.is_none() => return Err(Status::unauthenticated("no token was given")),
            _ => return Err(Status::unauthenticated("the token is wrong")),
        }
        Ok(request)
    }
}
