//! A run of steps with one purpose.

use std::fmt;

use super::Local;
use crate::{Phase, Step};

/// Appends one batch of steps.
type Batch<'a> = Box<dyn Fn(usize, &mut Steps) + Send + Sync + 'a>;

/// A run of steps with one purpose. It waits for every put that it gives a credit for.
pub struct Stage<'a> {
    phase: Phase,
    body: Body<'a>,
}

enum Body<'a> {
    Listed(Vec<Step>),
    Local(Local),
    Lazy(usize, Batch<'a>),
}

impl<'a> Stage<'a> {
    /// Which links its steps use.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Its plain steps, which need no shared memory.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        (0..self.batches()).flat_map(|index| self.batch(index))
    }

    /// As [`Self::steps`], and frees the stage when they are through.
    pub fn into_steps(self) -> impl Iterator<Item = Step> + use<'a> {
        let (listed, rest) = match self.body {
            Body::Listed(steps) => (steps, None),
            _ => (Vec::new(), Some(self)),
        };
        let batches = |stage: Self| (0..stage.batches()).flat_map(move |index| stage.batch(index));
        listed.into_iter().chain(rest.into_iter().flat_map(batches))
    }

    pub(super) fn listed(phase: Phase, mut steps: Steps) -> Self {
        steps.0.shrink_to_fit();
        Self { phase, body: Body::Listed(steps.0) }
    }

    pub(super) fn of_host(local: Local) -> Self {
        Self { phase: Phase::WithinHost, body: Body::Local(local) }
    }

    pub(super) fn lazy(phase: Phase, batches: usize, batch: impl Fn(usize, &mut Steps) + Send + Sync + 'a) -> Self {
        Self { phase, body: Body::Lazy(batches, Box::new(batch)) }
    }

    fn batches(&self) -> usize {
        if let Body::Lazy(batches, _) = self.body { batches } else { 1 }
    }

    fn batch(&self, index: usize) -> Vec<Step> {
        let mut steps = Steps::default();
        match &self.body {
            Body::Listed(listed) => steps.0.clone_from(listed),
            Body::Local(local) => local.expand(&mut steps),
            Body::Lazy(_, batch) => batch(index, &mut steps),
        }
        steps.0
    }
}

impl fmt::Debug for Stage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("phase", &self.phase).finish_non_exhaustive()
    }
}

/// Steps being written.
#[derive(Default)]
pub(super) struct Steps(pub Vec<Step>);
