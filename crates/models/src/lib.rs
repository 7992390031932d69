//! The protocols of shared memory, checked with loom.
//!
//! The shipped source files are compiled here as they are. They touch shared memory only through `oxccl_node::sync`,
//! and that name leads to this crate's `sync`, where loom sees every access. The `stand_ins` replace what needs a clock
//! or the kernel. Each of the `models` fails on a data race, a wrong result, or a rank that sleeps for ever.

#![cfg(test)]
#![allow(dead_code, reason = "the models leave parts of the shipped files unused")]

extern crate self as oxccl_node;

#[path = "../../cpu/src/area.rs"]
mod area;
#[path = "../../node/src/bell.rs"]
mod bell;
#[path = "../../cluster/src/stream/ring.rs"]
mod byte_ring;
#[path = "../../cpu/src/copy.rs"]
mod copy;
#[path = "../../cpu/src/moves.rs"]
mod moves;
#[path = "../../node/src/notice.rs"]
mod notice;
#[path = "../../cpu/src/one_shot.rs"]
mod one_shot;
#[path = "../../cpu/src/prefetch.rs"]
mod prefetch;
#[path = "../../cpu/src/ring.rs"]
mod ring;
#[path = "../../node/src/seat.rs"]
mod seat;
#[path = "../../cpu/src/signal.rs"]
mod signal;
#[path = "../../cpu/src/step.rs"]
mod step;
#[path = "../../cpu/src/transfer.rs"]
mod transfer;
#[path = "../../cpu/src/tuning.rs"]
mod tuning;
#[path = "../../cpu/src/two_shot.rs"]
mod two_shot;

mod life_lock;
mod models;
mod stand_ins;
mod sync;

use node::{Pace, RankSet, block_on};

use crate::bell::Bell;
use crate::stand_ins::HostEngine;
use crate::sync::SharedMemory;
