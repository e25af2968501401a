//! Gets images and snapshots from one worker to another. Workers have no ports, so the bytes pass
//! through the farm, which keeps none of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, FutureExt, Shared};
use futures::stream::{BoxStream, FuturesUnordered, StreamExt};
use prost::Message;
use rollfarm_proto::worker::{LayerChunk, Located, Wanted, command, pipe_output, reply};
use tonic::Status;

use super::link::{Link, Pipe};

/// Every worker is asked, so all that want the same thing within this time share one search.
const FRESH_FOR: Duration = Duration::from_secs(2);

type Search = Shared<BoxFuture<'static, Option<Located>>>;

#[derive(Default)]
pub struct Searches(Mutex<HashMap<Vec<u8>, (Instant, Search)>>);

impl Searches {
    pub fn locate(&self, wanted: Wanted, workers: impl FnOnce() -> Vec<Arc<Link>>) -> Search {
        let mut searches = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        searches.retain(|_, (since, _)| since.elapsed() < FRESH_FOR);
        let new = |wanted| (Instant::now(), search(wanted, workers()).boxed().shared());
        searches.entry(wanted.encode_to_vec()).or_insert_with(|| new(wanted)).1.clone()
    }
}

/// The first worker that has the original, or else one that has a copy.
async fn search(wanted: Wanted, workers: Vec<Arc<Link>>) -> Option<Located> {
    let ask = |link: &Arc<Link>| {
        let (holder, call) = (link.id.0, link.ask(None, command::Kind::LookFor(wanted.clone())));
        call.map(move |reply| match reply.ok()?.kind {
            reply::Kind::Located(located) => Some(Located { holder, ..located }),
            _ => None,
        })
    };
    let mut answers: FuturesUnordered<_> =
        workers.iter().filter(|link| link.is_connected()).map(ask).collect();
    let mut copy = None;
    while let Some(answer) = answers.next().await {
        match answer {
            Some(original) if !original.copy => return Some(original),
            answer => copy = copy.or(answer),
        }
    }
    copy
}

pub async fn layer(
    holder: Option<Arc<Link>>,
    digest: String,
) -> Result<BoxStream<'static, Result<LayerChunk, Status>>, Status> {
    let gone = || Status::not_found("the worker that had the layer no longer has, or is gone");
    let (_reply, pipe) =
        holder.ok_or_else(gone)?.ask_with_pipe(None, command::Kind::SendLayer(digest));
    let Pipe { input, output } = pipe.await.map_err(|_| gone())?;
    let chunks = output.map(move |message| {
        let _open = &input;
        match message?.part {
            Some(pipe_output::Part::Stdout(data)) => Ok(LayerChunk { data }),
            _ => Err(Status::internal("the worker sent something that is not a layer")),
        }
    });
    Ok(chunks.boxed())
}
