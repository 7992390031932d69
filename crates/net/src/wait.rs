//! How a wait in set-up is reported and ended.

use std::sync::Arc;
use std::time::Instant;

use oxccl_core::{Patience, Result};

use crate::message::Missing;

/// Asked every tick whether to go on waiting. The top of the tree says which ranks it still lacks, and the others
/// name none.
pub type Watch = Arc<dyn Fn(&[usize]) -> Result<()> + Send + Sync>;

/// What ranks meet for, unless they say otherwise.
pub const SET_UP: &str = "set-up";

pub struct SetUpWait {
    rank: usize,
    start: Instant,
    patience: Patience,
    watch: Watch,
    purpose: &'static str,
}

impl SetUpWait {
    pub fn new(rank: usize, patience: Patience, watch: &Watch) -> Self {
        Self { rank, start: Instant::now(), patience, watch: watch.clone(), purpose: SET_UP }
    }

    pub fn named(self, purpose: &'static str) -> Self {
        Self { purpose, ..self }
    }

    /// The parts of `certain` have not come. What is `reported` may be out of date: a rank may since have come, and
    /// gone. `trouble` is why the other hosts are not heard from.
    pub fn check(&mut self, certain: &[usize], reported: &Missing, trouble: Option<&str>) -> Result<()> {
        (self.watch)(certain)?;
        let trouble = trouble.map_or(String::new(), |trouble| format!(" ({trouble})"));
        self.patience.check(self.rank, self.start.elapsed(), || format!("{reported} in {}{trouble}", self.purpose))
    }

    /// For a rank that has yet to be let in. Finding out who is `awaited` may be dear.
    pub fn check_outside(&mut self, awaited: impl Fn() -> Missing) -> Result<()> {
        (self.watch)(&[])?;
        self.patience.check(self.rank, self.start.elapsed(), || format!("{} in {}", awaited(), self.purpose))
    }

    pub fn check_with_no_news(&mut self) -> Result<()> {
        self.check(&[], &Missing::default(), None)
    }
}
