//! The fuzzer's entry: a peer's set-up, its records and its bells. What acts on them needs a device.

use oxccl_core::Result;
use oxccl_fuzzing::Input;
use oxccl_transport::Key;

use crate::connect::{Hello, Lanes};
use crate::job::{Ends, Job, Purpose};
use crate::place::{Directions, MAX_SEGMENTS, Place};
use crate::record::Record;
use crate::stream::{OUTBOX_BYTES, RING_BYTES, Stream};

/// The first byte chooses the parser.
pub fn run(bytes: &[u8]) {
    let (mut input, parsers) = (Input(bytes), [set_up, records, bells]);
    parsers[input.below(parsers.len())](input);
}

fn set_up(mut input: Input) {
    input.value::<Result<Hello>>();
    if let Some(Ok(lanes)) = input.value::<Result<Lanes>>() {
        follow(lanes.ring, RING_BYTES);
    }
}

fn records(Input(mut bytes): Input) {
    while let Ok(Some((record, behind))) = Record::read(&mut bytes) {
        let mut written = Vec::new();
        record.write(&[behind], &mut written);
        assert_eq!(Record::read(&mut &written[..]), Ok(Some((record.clone(), behind))));
        if let Record::Offer { len, target: Some(target), .. } = record {
            follow(target, len);
        }
    }
}

/// If the directions are taken, the requests for `len` bytes cover just those, each within a segment and with its key.
fn follow(directions: Directions, len: usize) {
    let Ok(target) = Place::of_peer(directions.clone(), len, MAX_SEGMENTS) else { return };
    let source = Place::of_peer(Directions { address: 0, segments: vec![(u64::MAX, [0; 4])] }, len, 1).unwrap();
    let job = Job { purpose: Purpose::Flush { key: Key(0, 0) }, source: Some(source.clone()), target, len };
    let (mut segments, mut done) = (directions.segments.iter(), 0);
    while done < len {
        let ((request, bytes), (end, keys)) =
            (job.request(done, Ends { own: 0, peer: 1 }, &source), segments.next().unwrap());
        assert_eq!((request.remote_address, request.rkey), (directions.address + done as u64, keys[1]));
        assert!(bytes > 0 && request.remote_address + bytes as u64 <= *end);
        done += bytes;
    }
    assert_eq!(done, len);
}

/// Whatever the peer rings, reads stay within the ring and writes within the outbox.
fn bells(mut input: Input) {
    let (mut stream, mut ends) = (Stream::default(), Vec::new());
    while !input.0.is_empty() {
        match input.below(4) {
            0 if stream.hear(u32::from_le_bytes(input.array())).is_err() => return,
            0 => {}
            1 if stream.backlog_len() < RING_BYTES => {
                stream.push(&Record::Note(Key(0, 0)), &[&[0; 16 << 10][..input.below(256) << 6]]);
            }
            2 => ends.drain(..).for_each(|end| stream.complete(end)),
            _ => assert!(stream.take_arrived().count() <= RING_BYTES),
        }
        if let closing @ 1.. = stream.peer_lost() & !stream.lost() {
            stream.lose(closing);
            ends.clear();
        }
        while let Some((write, bytes)) = stream.next_write() {
            let len = write.range.clone().count();
            assert!(write.range.start as usize % OUTBOX_BYTES + len <= OUTBOX_BYTES && bytes.len() <= len);
            ends.push(write.range.end);
        }
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("networks", run);
}
