use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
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

/// The kind, the call and the payload of each frame, and whether the stream was refused after them.
fn read_in_pieces(bytes: &[u8], piece: usize) -> (Vec<(u8, u32, Vec<u8>)>, bool) {
    let (mut writer, stream) = tokio::io::duplex(piece);
    let read = async {
        let (mut reader, mut frames) = (Reader::new(stream, MAX_CHUNK), Vec::new());
        loop {
            match reader.next().await {
                Ok(Some(frame)) => {
                    frames.push((frame.kind as u8, frame.call, frame.payload.into()))
                }
                end => return (frames, end.is_err()),
            }
        }
    };
    let write = async move { drop(writer.write_all(bytes).await) };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { tokio::join!(read, write).0 })
}

fn frames() -> impl Strategy<Value = Vec<(u8, u32, Vec<u8>)>> {
    let payload = prop_oneof![9 => vec(any::<u8>(), 0..40), 1 => vec(any::<u8>(), 2000..2100)];
    vec((0..=Kind::Idle as u8, any::<u32>(), payload), 0..8)
}

fn encode((kind, call, payload): &(u8, u32, Vec<u8>)) -> Vec<u8> {
    let words = [payload.len() as u32, 0, *call].map(u32::to_le_bytes);
    [words.as_flattened(), &[*kind], payload].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_stream_in_any_pieces_and_cut_anywhere_gives_the_frames_before_the_cut(
        frames in frames(),
        piece in 1..3000usize,
        cut in any::<Index>(),
    ) {
        let bytes: Vec<_> = frames.iter().flat_map(encode).collect();
        prop_assert_eq!(read_in_pieces(&bytes, piece), (frames.clone(), false));
        let cut = cut.index(bytes.len() + 1);
        let mut end = 0;
        let whole = frames.into_iter().take_while(|frame| {
            end += encode(frame).len();
            end <= cut
        });
        prop_assert_eq!(read_in_pieces(&bytes[..cut], piece), (whole.collect(), false));
    }

    #[test]
    fn a_bad_header_is_refused_before_its_payload_and_after_the_frames_ahead(
        frames in frames(),
        piece in 1..3000usize,
        (kind, length) in prop_oneof![
            (Kind::Idle as u8 + 1.., 0..=MAX_CHUNK),
            (any::<u8>(), MAX_CHUNK + 1..=u32::MAX as usize),
        ],
    ) {
        let bytes: Vec<_> = frames.iter().flat_map(encode).chain(raw_frame(kind, length, b"")).collect();
        prop_assert_eq!(read_in_pieces(&bytes, piece), (frames, true));
    }

    #[test]
    fn whatever_a_guest_sends_a_call_ends_and_hears_only_its_own_output(frames in frames()) {
        let frames = frames.into_iter().map(|(kind, call, payload)| (kind, call % 3, payload));
        let frames = Vec::from_iter(frames);
        let bytes: Vec<_> = frames.iter().flat_map(encode).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let heard = runtime.block_on(async {
            let link = Link::new(std::io::Cursor::new(bytes), tokio::io::sink());
            let (mut call, mut heard) = (link.call(1, REQUEST).unwrap(), Vec::new());
            while let Ok(event) = call.output.next().await {
                match event {
                    Event::Stdout(data) => heard.push((Kind::Stdout as u8, 1, data.to_vec())),
                    Event::Stderr(data) => heard.push((Kind::Stderr as u8, 1, data.to_vec())),
                    Event::Started | Event::Reply(_) => {}
                }
            }
            heard
        });
        let outputs = [Kind::Stdout as u8, Kind::Stderr as u8];
        let own = frames.into_iter().filter(|(kind, call, _)| *call == 1 && outputs.contains(kind));
        prop_assert!(Vec::from_iter(own).starts_with(&heard));
    }
}
