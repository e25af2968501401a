//! The `Grade` call. Its rows are read no faster than they are placed, and belong to its response:
//! when that is dropped, so are the holds that keep them from being cancelled.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::stream::{self, Stream, StreamExt};
use rollfarm_proto::v1::{self, GradeRequest, GradeResponse, Outcome};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Status, Streaming};

use super::order;
use crate::episodes::{Farm, Found, Order, Refusal};

/// Rows of one stream that may be in the queue.
const READ_AHEAD: usize = 16;

/// Rows of one stream that may be unanswered.
const MAX_ROWS: usize = 65_536;

/// How often a row looks for room in a full queue.
const QUEUE_POLL: Duration = Duration::from_millis(10);

struct Reader {
    farm: Arc<Farm>,
    requests: Streaming<GradeRequest>,
    read_ahead: Arc<Semaphore>,
}

struct Row {
    farm: Arc<Farm>,
    request_id: String,
    order: Arc<Order>,
    found: Found,
    queued: OwnedSemaphorePermit,
}

pub fn responses(
    farm: Arc<Farm>,
    requests: Streaming<GradeRequest>,
) -> impl Stream<Item = Result<GradeResponse, Status>> {
    // A refusal ends the stream, but only after the rows before it have been answered.
    let refusal = Arc::new(OnceLock::new());
    let reader = Reader { farm, requests, read_ahead: Arc::new(Semaphore::new(READ_AHEAD)) };
    let rows = stream::unfold((reader, refusal.clone()), |(mut reader, refusal)| async move {
        let row = reader.next().await.map_err(|status| refusal.set(status)).ok()??;
        Some((row, (reader, refusal)))
    });
    let last = stream::once(async move { stream::iter(refusal.get().cloned().map(Err)) }).flatten();
    rows.map(Row::answer).buffer_unordered(MAX_ROWS).chain(last)
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Row>, Status> {
        let Ok(queued) = self.read_ahead.clone().acquire_owned().await else { return Ok(None) };
        let Some(request) = self.requests.message().await? else { return Ok(None) };
        let request_id = request.request_id.clone();
        let order = Arc::new(order::grade(&self.farm, request)?);
        self.farm.await_runtimes(&order).await?;
        let found = admit(&self.farm, &order).await?;
        Ok(Some(Row { farm: self.farm.clone(), request_id, order, found, queued }))
    }
}

impl Row {
    async fn answer(self) -> Result<GradeResponse, Status> {
        let Self { farm, request_id, order, found, queued } = self;
        found.dequeued().await;
        drop(queued);
        let mut outcome: Outcome = farm.outcome(&found).await?;
        // This stream still wants it, so it was another that broke, just before this one asked.
        while outcome.status() == v1::Status::Cancelled {
            outcome = farm.outcome(&admit(&farm, &order).await?).await?;
        }
        Ok(GradeResponse { request_id, outcome: Some(outcome) })
    }
}

/// A batch waits for room in the queue, where a single request is refused.
async fn admit(farm: &Arc<Farm>, order: &Arc<Order>) -> Result<Found, Status> {
    let since = Instant::now();
    loop {
        match farm.admit(order) {
            Err(Refusal::QueueFull) if since.elapsed() < farm.config.queue.wait => {}
            result => return Ok(result?),
        }
        tokio::time::sleep(QUEUE_POLL).await;
    }
}
