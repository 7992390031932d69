//! If siblings share a held stream, their kernels for the same call are behind the one that has failed, and would not
//! start and see the failure until it is aborted. So their hosts look for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use oxccl_core::Signature;
use oxccl_node::{RankSet, Roster};

use crate::layout::{SIGNAL_SHAPE, TRANSFERS_SHAPE};
use crate::monitor::Boards;

/// The ticks for which a rank's own kernel, if that runs, has the chance to report a better cause.
const PATIENCE: u32 = 10;

/// A chore of the rank's lifeline.
pub fn watch_siblings(boards: Boards, roster: Arc<Roster>, siblings: RankSet) -> impl FnMut() + Send {
    let mut sightings = 0;
    move || {
        let failed_call = |sibling| {
            let board = boards.of(sibling);
            // Acquire: pairs with the fence in the kernel's `report`.
            let has_failed = board.fault.load(Acquire) != 0 && roster.is_gone(sibling);
            let call = Signature { shape: board.call_shape.load(Relaxed), count: board.call_count.load(Relaxed) };
            let is_collective = !(TRANSFERS_SHAPE..=SIGNAL_SHAPE).contains(&call.shape);
            let collective = (has_failed && is_collective).then(|| call.label(board.call_number.load(Relaxed)));
            let other = || boards.watch_of(sibling).holder().filter(|_| roster.is_gone(sibling)).map(str::to_owned);
            collective.or_else(other).map(|call| (sibling, call))
        };
        if let Some((sibling, call)) = { siblings }.find_map(failed_call).filter(|_| roster.check().is_ok()) {
            sightings += 1;
            if sightings == PATIENCE {
                roster.fail(roster.loss(RankSet::from_iter([sibling]), &call));
            }
        }
    }
}
