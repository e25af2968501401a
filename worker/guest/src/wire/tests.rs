use bytes::Bytes;
use rollfarm_proto::guest::{Measure, request};
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::endpoint::WINDOW;
use super::frame::{self, Kind, MAX_CHUNK, MAX_REQUEST, Reader};
use super::serve::{self, DONE, Endpoint};
use super::{Error, Event, Link};

const REQUEST: request::Kind = request::Kind::Measure(Measure {});

fn link() -> (Link, DuplexStream) {
    let (ours, theirs) = tokio::io::duplex(1024);
    let (reader, writer) = tokio::io::split(ours);
    (Link::new(reader, writer), theirs)
}

/// A link to a guest that copies each call's input to its stdout.
fn echoing_link() -> Link {
    let (link, stream) = link();
    let (reader, writer) = tokio::io::split(stream);
    let (endpoint, queue) = Endpoint::new();
    tokio::spawn(frame::write_all(writer, queue));
    tokio::spawn(async move {
        let mut reader = Reader::new(reader, MAX_REQUEST);
        while let Some(frame) = reader.next().await.unwrap() {
            if frame.kind != Kind::Request {
                endpoint.deliver(frame).unwrap();
                continue;
            }
            let (mut source, sink) = serve::accept(&endpoint, &frame);
            tokio::spawn(async move {
                while let Some(data) = source.next().await {
                    let _ = sink.send(Kind::Stdout, data).await;
                }
                sink.reply(DONE);
            });
        }
    });
    link
}

fn raw_frame(kind: u8, length: usize, payload: &[u8]) -> Vec<u8> {
    let words = [length as u32, 0, 1].map(u32::to_le_bytes);
    [words.as_flattened(), &[kind], payload].concat()
}

#[tokio::test]
async fn a_call_that_nobody_reads_stalls_no_other() {
    let link = echoing_link();
    let data = Bytes::from_iter((0..10 * WINDOW).map(|i| (i % 251) as u8));
    let stalled = link.call(1, REQUEST).unwrap();
    let mut busy = link.call(1, REQUEST).unwrap();
    let mut echoed = Vec::new();
    let feed = async {
        busy.input.send(data.clone()).await.unwrap();
        busy.input.end().await.unwrap();
    };
    let read = async {
        while let Event::Stdout(chunk) = busy.output.next().await.unwrap() {
            echoed.extend(chunk);
        }
    };
    tokio::select! {
        _ = stalled.input.send(data.clone()) => panic!("an unread call took ten windows"),
        _ = async { tokio::join!(feed, read) } => {}
    }
    assert_eq!(echoed, data);
}

#[tokio::test]
async fn a_guest_that_breaks_the_protocol_is_cut_off() {
    let chunk = raw_frame(Kind::Stdout as u8, MAX_CHUNK, &[0; MAX_CHUNK]);
    let cases = [
        (raw_frame(200, 0, b""), "unknown kind"),
        (raw_frame(Kind::Stdout as u8, u32::MAX as usize, b""), "a frame of"),
        (raw_frame(Kind::Credit as u8, 4, &[255; 4]), "never sent"),
        (chunk.repeat(WINDOW / MAX_CHUNK + 1), "window"),
        (raw_frame(Kind::Stdout as u8, 0, b"").repeat(WINDOW), "window"),
    ];
    for (bytes, reason) in cases {
        let (link, mut guest) = link();
        let _call = link.call(1, REQUEST).unwrap();
        let _ = guest.write_all(&bytes).await;
        assert!(link.closed().await.contains(reason), "{reason}");
    }
}

#[tokio::test]
async fn calls_fail_once_the_stream_has_ended() {
    let (link, guest) = link();
    let mut before = link.call(1, REQUEST).unwrap();
    drop(guest);
    assert!(matches!(before.output.next().await, Err(Error::Closed(_))));
    assert!(matches!(link.ask(1, REQUEST).await, Err(Error::Closed(_))));
}
