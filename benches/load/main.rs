//! The programs of `benches/fleet.py`. Python could not keep a farm busy.

mod client;
mod echo;
mod workers;

use std::net::SocketAddr;

use clap::Parser;
use rollfarm_proto::v1::{Action, Observation, action};
use tokio::runtime::{Builder, Runtime};
use tonic::Request;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;

#[derive(Parser)]
enum Role {
    /// Opens episodes and takes steps, as lines on stdin tell it to
    Client {
        #[arg(long)]
        farm: String,
        #[arg(long)]
        echo: String,
    },
    /// Joins a farm as many workers that have no sandboxes
    Workers {
        #[arg(long)]
        farm: String,
        #[arg(long)]
        count: u64,
        /// The room of each
        #[arg(long)]
        episodes: u32,
    },
    /// Answers `Step` with its own command, and does nothing else
    Echo {
        #[arg(long)]
        listen: SocketAddr,
    },
}

fn main() -> anyhow::Result<()> {
    match Role::parse() {
        Role::Client { farm, echo } => Runtime::new()?.block_on(client::obey(&farm, &echo)),
        Role::Echo { listen } => Runtime::new()?.block_on(echo::serve(listen)),
        // They stand for other machines, so they should take as little of this one as they can.
        Role::Workers { farm, count, episodes } => Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(workers::run(&farm, count, episodes)),
    }
}

#[derive(Clone)]
struct Bearer(MetadataValue<Ascii>);

impl Bearer {
    fn from_env() -> anyhow::Result<Self> {
        Ok(Self(format!("Bearer {}", std::env::var("ROLLFARM_TOKEN")?).parse()?))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> tonic::Result<Request<()>> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// What the echo server and the simulated workers both answer.
fn echoed(action: Option<Action>) -> Observation {
    let stdout = match action.and_then(|action| action.kind) {
        Some(action::Kind::Shell(shell)) => shell.command,
        _ => Default::default(),
    };
    Observation { exit_code: Some(0), stdout, ..Default::default() }
}
