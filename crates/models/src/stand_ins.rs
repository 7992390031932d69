//! What the shipped files need around them: a rank's state, its waits, and a sum.

use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::time::Duration;

use oxccl_core::tuning::Values;
use oxccl_core::{Call, Error, Exchange, Result, SIGNALS, Transfer};

use crate::area::Area;
use crate::copy::AdaptiveCopier;
use crate::sync::ptr;
use crate::transfer::Link;
use crate::tuning::{CACHE_LINE, Tuning};
use crate::{Bell, Pace, RankSet};

/// The least that the layout allows.
pub const FRAGMENT: usize = 128;

/// How a rank waits. The real wait spins and then sleeps, as a clock says.
#[derive(Clone, Copy, PartialEq)]
pub enum Waits {
    /// So the bell's fences cannot make up for an order that the data lacks.
    Spinning,
    Sleeping,
}

pub struct HostEngine {
    pub area: Area,
    pub roster: Roster,
    pub tuning: Tuning,
    pub stager: AdaptiveCopier,
    pub step: u64,
    pub calls: u64,
    pub lookout: Lookout,
    pub links: Box<[Link]>,
    pub signals_seen: Box<[[u64; SIGNALS]]>,
}

impl HostEngine {
    /// Every rank's, with the smallest pieces, so that a few bytes take many rounds.
    pub fn all(size: usize, waits: Waits) -> Vec<Self> {
        static VALUES: LazyLock<Values> =
            LazyLock::new(|| oxccl_core::tuning::Tuning::built_in().values(&"cpu distinct".parse().unwrap()));
        let tuning = Tuning { chunk: CACHE_LINE, piece: CACHE_LINE, fragment: FRAGMENT, ..Tuning::new(&VALUES, size) };
        let engine = |rank| Self {
            area: Area::open(&mut Roster { rank, size, waits }, FRAGMENT).unwrap(),
            roster: Roster { rank, size, waits },
            tuning,
            stager: tuning.adaptive_copier(),
            step: 1,
            calls: 0,
            lookout: Lookout,
            links: (0..size).map(|peer| Link::new(rank, peer, &tuning)).collect(),
            signals_seen: vec![[0; SIGNALS]; size].into(),
        };
        (0..size).map(engine).collect()
    }

    /// Sums words of 64 bits.
    pub unsafe fn reduce(
        &self,
        _: &Call,
        input: impl Fn(&Area, usize) -> *const u8,
        outputs: &[*mut u8],
        (bytes, _): (usize, bool),
    ) {
        for offset in (0..bytes).step_by(size_of::<u64>()) {
            // SAFETY: the promise that the real one asks for.
            unsafe {
                let word = |rank| ptr::read::<u64>(input(&self.area, rank).add(offset).cast());
                let sum: u64 = (0..self.roster.size).map(word).sum();
                outputs.iter().for_each(|output| ptr::write(output.add(offset).cast(), sum));
            }
        }
    }
}

pub struct Roster {
    rank: usize,
    size: usize,
    waits: Waits,
}

impl Roster {
    pub fn peers(&self) -> RankSet {
        (0..self.size).filter(|&peer| peer != self.rank).collect()
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn fail(&self, error: Error) -> Error {
        error
    }

    pub fn meets_soon(&self, bell: &Bell, _: Pace<'_>, arrived: impl Fn(usize) -> bool) -> Result<bool> {
        // While ranks spin, this look would only be the first of `meet`'s.
        Ok(self.waits == Waits::Sleeping && bell.ring_after(|| self.peers().all(arrived)))
    }

    pub async fn meet(
        &self,
        mut missing: RankSet,
        bell: &Bell,
        _: Pace<'_>,
        arrived: impl Fn(usize) -> bool,
        _: impl Fn() -> String,
    ) -> Result<()> {
        self.wait(bell, || {
            missing = missing.such_that(|peer| !arrived(peer));
            missing.is_empty()
        });
        if self.waits == Waits::Sleeping {
            Bell::ring([bell]);
        }
        Ok(())
    }

    /// A look that decides nothing would only multiply the orders.
    pub fn linger(&self, _: RankSet, _: Pace<'_>, _: impl Fn(usize) -> bool) {}

    pub fn any_comes_soon(&self, peers: RankSet, _: Pace<'_>, arrived: impl Fn(usize) -> bool) -> bool {
        peers.into_iter().any(arrived)
    }

    pub async fn wait_for_any(
        &self,
        peers: RankSet,
        bell: &Bell,
        _: Pace<'_>,
        arrived: impl Fn(usize) -> bool,
        _: impl Fn() -> String,
    ) -> Result<()> {
        self.wait(bell, || peers.into_iter().any(&arrived));
        Ok(())
    }

    fn wait(&self, bell: &Bell, mut is_over: impl FnMut() -> bool) {
        while !is_over() {
            match self.waits {
                Waits::Spinning => loom::thread::yield_now(),
                Waits::Sleeping => bell.sleep_unless(Duration::MAX, &mut is_over),
            }
        }
    }
}

/// The layout asks only for the number of ranks.
impl Exchange for Roster {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&mut self, _: Vec<u8>, _: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        unreachable!("the ranks have one mapping")
    }
}

/// Nothing is recorded.
pub struct Lookout;

impl Lookout {
    pub fn collective(&self, _: &Call, _: bool) {}

    pub fn transfers(&self, _: &[Transfer]) {}
}
