//! A rank's recent collectives, against which a waiting peer has its own checked.

use std::collections::VecDeque;

use oxccl_core::{Result, Signature};

/// No rank gets this far ahead of a peer that it has exchanged anything with.
const KEPT: usize = 256;

/// Collectives take *turns*, counted from 1. So do meetings, which the user's call numbers leave out.
#[derive(Debug)]
pub struct Ledger {
    recent: VecDeque<Entry>,
    calls: u64,
    /// The last turn that has begun, and the last that has finished.
    pub begun: u64,
    pub finished: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub turn: u64,
    pub number: u64,
    pub signature: Signature,
}

impl Entry {
    pub fn label(&self) -> String {
        self.signature.label(self.number)
    }
}

impl Ledger {
    pub fn new(first_count: u64) -> Self {
        Self { recent: VecDeque::with_capacity(KEPT), calls: first_count, begun: 0, finished: 0 }
    }

    pub fn begin(&mut self, signature: Signature) -> Entry {
        self.begun += 1;
        let entry = Entry { turn: self.begun, number: self.calls + 1, signature };
        self.calls += u64::from(!signature.is_meeting());
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
        entry
    }

    /// Fails if `rank`, this one, made another call in that turn than `peer` does.
    pub fn compare(&self, rank: usize, peer: usize, (turn, theirs): (u64, Signature)) -> Result<()> {
        match self.recent.iter().rev().find(|entry| entry.turn == turn) {
            Some(ours) if ours.signature != theirs => {
                Err(Signature::mismatch(ours.number, (rank, ours.signature), (peer, theirs)))
            }
            _ => Ok(()),
        }
    }
}
