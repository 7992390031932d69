//! The fuzzer's entry: a dump file, and another process's recorder.

use oxccl_fuzzing::Input;

use crate::layout::{ENTRIES, LINK_TABLE, MAGIC, NOTES, NOTES_BYTES, STATE, VERSION, WORDS};
use crate::{Dump, KEPT_CALLS, read};

/// Whatever is taken names no rank beyond its size, and comes back from a dump as it was.
pub fn run(bytes: &[u8]) {
    let dump = if bytes.starts_with(b"{") { Dump::from_json(bytes).ok() } else { from_memory(Input(bytes)) };
    let Some(dump) = dump else { return };
    for record in &dump.ranks {
        let peers = record.calls.iter().filter_map(|call| call.peer).chain(record.links.iter().map(|link| link.peer));
        assert!(peers.chain([record.identity.rank]).all(|rank| rank < record.identity.size));
    }
    assert_eq!(Dump::from_json(dump.to_json().as_bytes()), Ok(dump));
}

/// The notes, and then words for the header, the first entries and the first links. All others are zero.
fn from_memory(mut input: Input) -> Option<Dump> {
    let len = input.below(256);
    let (notes, mut words) = (input.0.split_off(..len)?, vec![0u64; WORDS]);
    bytemuck::cast_slice_mut(&mut words[NOTES..])[..len].copy_from_slice(notes);
    (words[STATE], words[NOTES_BYTES]) = (MAGIC | VERSION, len as u64);
    while !input.0.is_empty() {
        let place = [0, ENTRIES, LINK_TABLE][input.below(3)] + input.below(NOTES);
        words[place] = input.value()?;
    }
    let copy = |first: usize, to: &mut [u64]| {
        to.copy_from_slice(&words[first..][..to.len()]);
        Ok(())
    };
    let record = read::record(copy).ok()??;
    assert!(record.calls.len() <= KEPT_CALLS);
    Some(Dump::new(vec![record]))
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("files", run);
}
