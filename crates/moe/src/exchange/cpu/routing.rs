//! Writing and reading a routing in host memory.

use std::slice;

use oxccl_core::Result;

use crate::exchange::fault::{self, explain, pair};
use crate::exchange::layout::{DROPPED, Header, Layout, Origin, Share, Slot, Summary};

/// Where this rank's slots went.
pub struct Sent<'a> {
    pub number: u64,
    pub starts: &'a [u32],
    /// By rank.
    pub tokens: &'a [u32],
    pub slots: &'a [Slot],
}

/// Where its rows came from.
pub struct Arrived<'a> {
    pub shares: &'a [Share],
    pub origins: &'a [Origin],
}

/// Sorts the slots by expert, unless an id is wrong.
///
/// # Safety
/// `routing` is aligned, and has the layout's bytes. `ids` are those of at most its tokens.
pub unsafe fn write(layout: &Layout, routing: *mut u8, ids: &[i64], number: u64) -> Result<()> {
    let (experts, topk) = (layout.experts as usize, layout.topk as usize);
    if let Some(index) = ids.iter().position(|id| !(-1..experts as i64).contains(id)) {
        let place = pair((index % topk) as u32, (index / topk) as u64);
        return Err(explain(layout.rank as usize, [fault::BAD_ID, place, ids[index] as u64, experts as u64]));
    }
    let (mut starts, mut sent) = (vec![0u32; experts + 1], vec![0u32; layout.ranks as usize]);
    let mut last_token = vec![usize::MAX; sent.len()];
    for (index, &id) in ids.iter().enumerate() {
        let mut slot = Slot { expert: DROPPED, nth: 0, place: 0, leads: 0 };
        if let Ok(expert) = usize::try_from(id) {
            let owner = layout.owner(expert);
            let leads = u32::from(std::mem::replace(&mut last_token[owner], index / topk) != index / topk);
            sent[owner] += leads;
            slot = Slot { expert: expert as u32, nth: starts[expert + 1], place: sent[owner] - 1, leads };
            starts[expert + 1] += 1;
        }
        // SAFETY: the caller's promise.
        unsafe { part::<Slot>(routing, layout.slots).add(index).write(slot) };
    }
    (1..=experts).for_each(|expert| starts[expert] += starts[expert - 1]);
    // SAFETY: the caller's promise.
    unsafe {
        part::<u32>(routing, layout.starts).copy_from_nonoverlapping(starts.as_ptr(), starts.len());
        part::<u32>(routing, layout.sent).copy_from_nonoverlapping(sent.as_ptr(), sent.len());
        let tokens = (ids.len() / topk) as u32;
        routing.cast::<Summary>().write(Summary { mark: layout.mark, number, tokens, rows: 0 });
    }
    Ok(())
}

/// Notes how many rows came from each rank.
///
/// # Safety
/// [`write`] has written `routing`, and the headers have been checked.
pub unsafe fn write_shares(layout: &Layout, routing: *mut u8, headers: &[Header]) {
    let mut first = 0;
    for (rank, header) in headers.iter().chain([&Header::default()]).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { part::<Share>(routing, layout.shares).add(rank).write(Share { first, position: header.position }) };
        first += header.entries;
    }
    // SAFETY: the caller's promise.
    unsafe { (*routing.cast::<Summary>()).rows = first };
}

impl Sent<'_> {
    /// Checks that it is a routing of this exchange for that many tokens.
    ///
    /// # Safety
    /// `routing` is aligned, has the layout's bytes, and is not written while the result lives.
    pub unsafe fn read(layout: &Layout, routing: *const u8, tokens: usize, form: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (summary, rank) = (unsafe { routing.cast::<Summary>().read() }, layout.rank as usize);
        if summary.mark != layout.mark {
            return Err(explain(rank, [fault::NO_ROUTING, form.into(), 0, 0]));
        }
        if summary.tokens as usize != tokens {
            return Err(explain(rank, [fault::OTHER_TOKENS, form.into(), tokens as u64, summary.tokens.into()]));
        }
        // SAFETY: the same, and `write` has filled these.
        unsafe {
            Ok(Self {
                number: summary.number,
                starts: slice::from_raw_parts(part(routing, layout.starts), layout.experts as usize + 1),
                tokens: slice::from_raw_parts(part(routing, layout.sent), layout.ranks as usize),
                slots: slice::from_raw_parts(part(routing, layout.slots), tokens * layout.topk as usize),
            })
        }
    }
}

impl Arrived<'_> {
    /// # Safety
    /// [`Sent::read`] has accepted `routing`, whose dispatch has been delivered.
    pub unsafe fn read(layout: &Layout, routing: *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let rows = (*routing.cast::<Summary>()).rows as usize;
            Self {
                shares: slice::from_raw_parts(part(routing, layout.shares), layout.ranks as usize + 1),
                origins: slice::from_raw_parts(part(routing, layout.origins), rows),
            }
        }
    }
}

fn part<T>(routing: *const u8, offset: u64) -> *mut T {
    routing.cast_mut().wrapping_add(offset as usize).cast()
}
