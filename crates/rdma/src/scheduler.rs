//! Which lane carries what. It does no I/O, and is told the time.
//!
//! Under `IB` all lanes are equal. Under `IB-CAST` a sample is a write's completion time less its time on the wire, and
//! a lane's weight goes as 1 / (its mean - the best mean + the best lane's lowest sample): the time that it would take
//! if the best lane had no queue.

use std::time::{Duration, Instant};

use oxccl_core::settings::{CastSettings, RdmaSettings};

/// A message is given out so much at a time, so that its later parts follow later weights.
const PORTION: usize = 1 << 20;
const MAX_PORTION: usize = 64 << 20;
/// Shares are multiples of this, which keeps the alignment of the message.
const GRAIN: usize = 128;
/// Even the worst lane gets this part of an equal share, so that it goes on being measured.
const LEAST_PART: f64 = 0.02;

pub struct Scheduler {
    lanes: Vec<Lane>,
    settings: CastSettings,
    pub is_weighted: bool,
    splits: bool,
    updated: Instant,
    reset: Instant,
}

#[derive(Clone, Default)]
struct Lane {
    is_closed: bool,
    /// Those of the open lanes add up to 1.
    weight: f64,
    /// The bytes by which it is behind its share of whole messages.
    owed: f64,
    samples: u32,
    /// In seconds. They stand until the first sample after a reset.
    mean_and_lowest: Option<(f64, f64)>,
}

impl Scheduler {
    pub fn new(lanes: usize, settings: &RdmaSettings, is_cast: bool, now: Instant) -> Self {
        Self {
            lanes: vec![Lane { weight: 1.0 / lanes as f64, ..Lane::default() }; lanes],
            settings: settings.cast,
            is_weighted: is_cast && settings.cast.is_enabled && lanes > 1,
            splits: settings.splits_data,
            updated: now,
            reset: now,
        }
    }

    /// The most to pass to [`Self::divide`].
    pub fn portion(&self) -> usize {
        if self.splits { (self.settings.least_share * self.lanes.len()).clamp(PORTION, MAX_PORTION) } else { PORTION }
    }

    /// Appends the lanes for `len` bytes, each with its share.
    pub fn divide(&mut self, len: usize, shares: &mut Vec<(usize, usize)>) {
        let count = self.open().count();
        if !self.splits || len / count < self.settings.least_share {
            return shares.push((self.pick(len), len));
        }
        let (mut weight_so_far, mut start) = (0.0, 0);
        for (place, (index, lane)) in self.open().enumerate() {
            weight_so_far += lane.weight;
            let due = ((len as f64 * weight_so_far).round() as usize).next_multiple_of(GRAIN);
            let end = if place + 1 == count { len } else { due.min(len) };
            shares.extend((end > start).then_some((index, end - start)));
            start = end;
        }
    }

    /// The lane for `len` bytes that stay together. One must be open.
    pub fn pick(&mut self, len: usize) -> usize {
        let by_weight = !self.splits || self.settings.weights_whole_messages;
        let equal = 1.0 / self.open().count() as f64;
        for lane in self.lanes.iter_mut().filter(|lane| !lane.is_closed) {
            lane.owed += len as f64 * if by_weight { lane.weight } else { equal };
        }
        let (index, _) = self.open().min_by(|(_, a), (_, b)| b.owed.total_cmp(&a.owed)).expect("a lane is open");
        self.lanes[index].owed -= len as f64;
        index
    }

    /// A write on `lane` has completed after `elapsed`, of which the port's speed explains `on_the_wire`.
    pub fn measure(&mut self, lane: usize, elapsed: Duration, on_the_wire: Duration, now: Instant) {
        if !self.is_weighted {
            return;
        }
        if self.settings.reset_interval.is_some_and(|interval| now - self.reset >= interval) {
            self.reset = now;
            self.lanes.iter_mut().for_each(|lane| lane.samples = 0);
        }
        // A port may be faster than it says.
        let sample = elapsed.saturating_sub(on_the_wire).max(elapsed / 16).as_secs_f64().max(1e-9);
        let lane = &mut self.lanes[lane];
        let (mean, lowest) = lane.mean_and_lowest.filter(|_| lane.samples > 0).unwrap_or((sample, sample));
        lane.samples = lane.samples.saturating_add(1);
        let part = self.settings.sample_weight.unwrap_or(1.0 / f64::from(lane.samples));
        lane.mean_and_lowest = Some((mean + part * (sample - mean), lowest.min(sample)));
        if now - self.updated >= self.settings.update_interval {
            self.updated = now;
            self.update();
        }
    }

    pub fn close(&mut self, lane: usize) {
        self.lanes[lane].is_closed = true;
        self.scale();
    }

    /// A lane that has yet to complete anything may be the slowest, but nothing says so: all wait for it.
    fn update(&mut self) {
        if self.open().any(|(_, lane)| lane.mean_and_lowest.is_none()) {
            return;
        }
        let measured = self.open().filter_map(|(_, lane)| lane.mean_and_lowest);
        let Some((best_mean, lowest)) = measured.min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
        for lane in &mut self.lanes {
            lane.weight = lane.mean_and_lowest.map_or(0.0, |(mean, _)| 1.0 / (mean - best_mean + lowest));
        }
        self.scale();
        let least = LEAST_PART / self.open().count() as f64;
        self.lanes.iter_mut().for_each(|lane| lane.weight = lane.weight.max(least));
        self.scale();
    }

    fn scale(&mut self) {
        let total: f64 = self.open().map(|(_, lane)| lane.weight).sum();
        self.lanes.iter_mut().filter(|lane| !lane.is_closed).for_each(|lane| lane.weight /= total);
    }

    fn open(&self) -> impl Iterator<Item = (usize, &Lane)> {
        self.lanes.iter().enumerate().filter(|(_, lane)| !lane.is_closed)
    }
}
