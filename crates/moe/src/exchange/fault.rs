//! What a call can find wrong once it runs. A kernel reports the same four words.

use oxccl_core::{Error, error};

use super::layout::{CARRIES_ROWS, CARRIES_VALUES, IS_COMBINE, IS_FP8, IS_ROUTED_AFRESH};

/// The kinds, each with its three facts. The token and the slot, the id, and the number of experts.
pub const BAD_ID: u64 = 1;
/// The rows that arrived, and those that there is room for.
pub const OVER_CAPACITY: u64 = 2;
pub const OVER_MAX_ROWS: u64 = 3;
/// The same, for a combine's input.
pub const FEW_ROWS: u64 = 4;
/// The call's form.
pub const NO_ROUTING: u64 = 5;
/// The call's form, its tokens, and the routing's.
pub const OTHER_TOKENS: u64 = 6;
/// The peer and the call's number, and then this rank's and the peer's form and routing.
pub const DISAGREEMENT: u64 = 7;
/// The peer.
pub const GARBLED: u64 = 8;
/// The call's form.
pub const OUT_OF_TURN: u64 = 9;

/// Two facts in a word: the first below 2^24.
pub fn pair(small: u32, large: u64) -> u64 {
    large << 24 | u64::from(small)
}

fn unpair(word: u64) -> (u32, u64) {
    (word as u32 & 0xff_ffff, word >> 24)
}

pub fn name(form: u32) -> &'static str {
    if form & IS_COMBINE == 0 { "dispatch" } else { "combine" }
}

pub fn explain(rank: usize, [kind, first, second, third]: [u64; 4]) -> Error {
    let call = name(first as u32);
    match kind {
        BAD_ID => {
            let ((slot, token), id) = (unpair(first), second as i64);
            error!(
                InvalidUsage,
                "dispatch on rank {rank}: token {token} names expert {id} in slot {slot}, but there are {third} experts"
            )
        }
        OVER_CAPACITY => {
            error!(InvalidUsage, "dispatch on rank {rank}: {first} rows arrived, but the capacity is {second}")
        }
        OVER_MAX_ROWS => {
            error!(
                InvalidUsage,
                "dispatch on rank {rank}: {first} rows arrived, but the exchange's max_rows is {second}"
            )
        }
        FEW_ROWS => error!(InvalidUsage, "combine on rank {rank}: {first} rows arrived, but it was given {second}"),
        NO_ROUTING => error!(InvalidUsage, "{call} on rank {rank}: routing is not from a dispatch of this exchange"),
        OTHER_TOKENS => error!(InvalidUsage, "{call} on rank {rank}: tokens is {second}, but the routing has {third}"),
        DISAGREEMENT => {
            let (peer, number) = unpair(first);
            let [ours, theirs] = [second, third].map(|word| describe(unpair(word)));
            error!(
                Mismatch,
                "ranks disagree: call #{number} of an exchange is {ours} on rank {rank}, but {theirs} on rank {peer}"
            )
        }
        GARBLED => error!(Remote, "rank {first} sent rank {rank} a garbled dispatch or combine"),
        OUT_OF_TURN => error!(
            InvalidUsage,
            "{call} on rank {rank} ran out of turn: each send of an exchange needs one receive before the next, also \
             in a graph or on another stream"
        ),
        _ => error!(Internal, "a kernel of rank {rank} reported the unknown fault {kind}"),
    }
}

fn describe((form, routing): (u32, u64)) -> String {
    let rows = if form & IS_FP8 == 0 { "rows" } else { "fp8 rows" };
    let load = match (form & CARRIES_ROWS != 0, form & CARRIES_VALUES != 0) {
        (true, false) => rows.to_owned(),
        (true, true) => format!("{rows} and values"),
        (false, _) => "values".to_owned(),
    };
    let by = if form & IS_ROUTED_AFRESH == 0 { format!(" by the routing of call #{routing}") } else { String::new() };
    format!("a {} of {load}{by}", name(form))
}
