//! How a wait in set-up is reported and ended.

use std::sync::Arc;
use std::time::Instant;

use oxccl_core::{Patience, Result};

use crate::message::Missing;

/// Asked every tick whether to go on waiting. The top of the tree says which ranks it still lacks, and the others
/// name none.
pub type Watch = Arc<dyn Fn(&[usize]) -> Result<()> + Send + Sync>;

pub struct SetUpWait {
    rank: usize,
    start: Instant,
    patience: Patience,
    watch: Watch,
}

impl SetUpWait {
    pub fn new(rank: usize, patience: Patience, watch: &Watch) -> Self {
        Self { rank, start: Instant::now(), patience, watch: watch.clone() }
    }

    /// The parts of `certain` have not come. What is `reported` may be out of date: a rank may since have come, and
    /// gone. `trouble` is why the other hosts are not heard from.
    pub fn check(&mut self, certain: &[usize], reported: &Missing, trouble: Option<&str>) -> Result<()> {
        (self.watch)(certain)?;
        let trouble = trouble.map_or(String::new(), |trouble| format!(" ({trouble})"));
        self.patience.check(self.rank, self.start.elapsed(), || format!("{reported} in set-up{trouble}"))
    }

    pub fn check_with_no_news(&mut self) -> Result<()> {
        self.check(&[], &Missing::default(), None)
    }
}
