//! The fuzzer's entry: a peer's set-up and its control frames. What acts on them needs a plugin.

use oxccl_core::Result;
use oxccl_fuzzing::Input;

use crate::abi::Address;
use crate::control::{FRAME_BYTES, Frame, Kind, MAX_BODY_BYTES};
use crate::layout::Layout;

/// The bytes are read as either.
pub fn run(bytes: &[u8]) {
    Input(bytes).value::<Result<(String, Vec<Address>)>>();
    let mut frame = Frame(&bytes[..bytes.len().min(FRAME_BYTES)]);
    while let Ok(Some((kind, _, body))) = frame.next_record() {
        if let (Kind::Offer | Kind::Start, Ok(layout)) = (kind, Layout::decode(body)) {
            assert_eq!(Layout::decode(layout.encode(&mut [0; MAX_BODY_BYTES]).unwrap()).as_ref(), Ok(&layout));
            cut_up(&layout);
        }
    }
}

/// No piece is empty, or passes a cut or the end.
fn cut_up(layout: &Layout) {
    let offsets =
        [0, layout.len.saturating_sub(1)].into_iter().chain(layout.cuts.iter().flat_map(|&cut| [cut - 1, cut]));
    for offset in offsets.filter(|&offset| offset < layout.len) {
        let end = layout.piece_end(offset);
        assert!(offset < end && end <= layout.len && end - offset <= layout.max_piece);
        assert!(!layout.cuts.iter().any(|cut| (offset + 1..end).contains(cut)));
    }
}

#[test]
fn the_seeds_pass() {
    oxccl_fuzzing::replay("networks", run);
}
