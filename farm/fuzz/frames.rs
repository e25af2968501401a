//! What a guest that has been taken over may send to its worker.

use std::io::Cursor;
use std::sync::LazyLock;

use futures::stream;
use rollfarm_guest::wire::{Event, Link};
use rollfarm_proto::guest::{Measure, request};
use tokio::runtime::{Builder, Runtime};
use tokio_util::io::StreamReader;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().expect("a runtime"));

/// Every call comes to an end, and hears the same wherever the stream is cut into reads.
pub fn from_a_guest(data: &[u8]) {
    let Some((&piece, data)) = data.split_first() else { return };
    let [whole, cut] =
        [usize::MAX, usize::from(piece) + 1].map(|piece| RUNTIME.block_on(hear(data, piece)));
    // As text, since a reply may hold a NaN.
    assert_eq!(format!("{whole:?}"), format!("{cut:?}"));
}

/// The events of each call, and why the stream ended.
async fn hear(data: &[u8], piece: usize) -> (Vec<Vec<Event>>, String) {
    let reads = data.chunks(piece).map(|read| std::io::Result::Ok(Cursor::new(read.to_vec())));
    let reader = StreamReader::new(stream::iter(Vec::from_iter(reads)));
    let link = Link::freezing(reader, tokio::io::sink(), |_| {});
    let calls = [0, 1, 1].map(|sandbox| link.call(sandbox, request::Kind::Measure(Measure {})));
    let reason = link.closed().await.to_owned();
    let mut heard = Vec::new();
    for call in calls {
        let (mut call, mut events) = (call.expect("a small request"), Vec::new());
        while let Ok(event) = call.output.next().await {
            assert!(!matches!(events.last(), Some(Event::Reply(_))), "{event:?} after the reply");
            events.push(event);
        }
        heard.push(events);
    }
    (heard, reason)
}
