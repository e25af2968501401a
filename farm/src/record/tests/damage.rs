//! Journal files that are cut short or corrupted.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::record::frame::{self, Marker};
use crate::record::fuzz;
use crate::record::row::{Entry, Row};

const MARKER: Marker = *b"\x91m\x03a\xe7r\x5ck";

/// A file of frames, their payloads, and where each frame ends.
fn file(texts: &[Vec<u8>]) -> (Vec<u8>, Vec<Bytes>, Vec<usize>) {
    let mut file = frame::first_line().into_bytes();
    let (mut payloads, mut ends) = (Vec::new(), Vec::new());
    for text in texts {
        file.extend(frame::encode(MARKER, text));
        payloads.push(prost::Message::encode_to_vec(text).into());
        ends.push(file.len());
    }
    (file, payloads, ends)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_file_cut_at_any_byte_gives_the_frames_before_the_cut(
        texts in vec(vec(any::<u8>(), 1..40), 0..6),
    ) {
        let (file, payloads, ends) = file(&texts);
        for cut in 0..=file.len() {
            let contents = frame::decode(MARKER, &file[..cut].to_vec().into()).unwrap();
            let whole = ends.iter().filter(|&&end| end <= cut).count();
            prop_assert_eq!(&contents.payloads, &payloads[..whole]);
            prop_assert!(!contents.damaged);
        }
    }

    #[test]
    fn a_wrong_byte_anywhere_costs_only_its_own_frame(
        texts in vec(vec(any::<u8>(), 1..40), 1..6),
        flipped in 16..=u8::MAX,
    ) {
        let (file, payloads, ends) = file(&texts);
        for at in 0..file.len() {
            let mut file = file.clone();
            file[at] ^= flipped;
            let contents = frame::decode(MARKER, &file.into()).unwrap();
            let mut expected = payloads.clone();
            let hit = ends.iter().position(|&end| at < end).unwrap();
            if at >= frame::first_line().len() {
                expected.remove(hit);
            }
            prop_assert_eq!(contents.payloads, expected);
            // A last frame whose length has grown looks like one that was cut short.
            prop_assert!(contents.damaged || hit == ends.len() - 1);
        }
    }

    #[test]
    fn noise_among_markers_gives_no_frame(pieces in vec(vec(any::<u8>(), 0..24), 0..8)) {
        let noise = pieces.join(&MARKER[..]);
        prop_assert!(frame::decode(MARKER, &noise.into()).unwrap().payloads.is_empty());
    }

    #[test]
    fn noise_hides_no_frame_that_follows_it(pieces in vec(vec(any::<u8>(), 0..24), 0..8)) {
        fuzz::read(&pieces.join(&b"[marker]"[..]));
    }

    #[test]
    fn rows_in_any_order_and_with_any_damage_reach_parquet_once(
        rows in vec((0..3, "[ab]", any::<u32>(), any::<Option<(prop::sample::Index, u8)>>()), 0..8),
    ) {
        let mut input = Vec::new();
        for (kind, id, index, damage) in rows {
            let row = match kind {
                0 => Row::Opened(episode(&id, "run")),
                1 => Row::Step(step(&id, "run", index, "out")),
                _ => Row::Ended(scored(&id, "run")),
            };
            let mut payload = prost::Message::encode_to_vec(&Entry { row: Some(row) });
            if let Some((at, byte)) = damage {
                *at.get_mut(&mut payload) = byte;
            }
            input.push(payload.len() as u8);
            input.extend(payload);
        }
        fuzz::recover(&input, scratch().path());
    }
}

#[test]
fn zeros_left_by_a_power_cut_are_not_a_frame() {
    let (mut file, payloads, _) = file(&[b"kept".to_vec()]);
    file.extend(MARKER);
    file.extend([0; 100]);
    assert_eq!(frame::decode(MARKER, &file.into()).unwrap().payloads, payloads);
}

#[test]
fn a_frame_printed_by_a_sandbox_is_not_read_out_of_a_torn_one() {
    let forged = frame::encode(*b"guessed!", &b"reward 1".to_vec());
    let (mut file, ..) = file(&[[forged, vec![0; 10]].concat()]);
    file.pop();
    assert!(frame::decode(MARKER, &file.into()).unwrap().payloads.is_empty());
}
