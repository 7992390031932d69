//! Who is habitually late.
//!
//! A rank's *lag* in a collective is how long after the median rank it began, or after its own call before, if the
//! others have run further ahead than that, as they can on a stream. A training step may have one late call among
//! hundreds, so lags count by their sum and not by their number. The few longest are left out of the verdict: a
//! checkpoint is no habit.

use std::collections::BTreeMap;

use oxccl_recorder::CallState;
use serde::Serialize;

use super::clocks::Clocks;
use super::ranks::{Communicator, Rank, collective};
use super::report::seconds;

const EXCUSED_CALLS: usize = 3;
/// A habit costs this part of the time, and this many times what the median rank's lags do.
const LEAST_SHARE: f64 = 0.05;
const TIMES_THE_USUAL: f64 = 3.0;
/// Ranks that wake from one call are this far apart at the next.
const LEAST_LAG_S: f64 = 100e-6;

#[derive(Default, Serialize)]
pub struct Lateness {
    /// The recent collectives that all the ranks that were read have begun.
    pub collectives: usize,
    /// From the first of those to the last.
    pub seconds: f64,
    /// The latest first.
    pub ranks: Vec<Latecomer>,
}

#[derive(Serialize)]
pub struct Latecomer {
    pub rank: usize,
    /// How many of the collectives it was late for, and by how long in all.
    pub calls: usize,
    pub seconds: f64,
}

impl Lateness {
    pub fn of(communicator: &Communicator, clocks: &Clocks) -> Self {
        let begins = Vec::from_iter(communicator.ranks.values().map(|rank| begins(rank, clocks)));
        let of_all = |number| begins.iter().map(|begins| begins.get(number).copied()).collect::<Option<Vec<_>>>();
        let calls = Vec::from_iter(begins[0].keys().filter_map(of_all));
        let (Some(first), Some(last), 2..) = (calls.iter().flatten().min(), calls.iter().flatten().max(), begins.len())
        else {
            return Self::default();
        };
        let mut lags = vec![Vec::new(); begins.len()];
        for (call, before) in calls.iter().zip([&vec![*first; begins.len()]].into_iter().chain(&calls)) {
            let usual = median(call.clone(), i128::cmp);
            for ((lags, begin), &before) in lags.iter_mut().zip(call).zip(before) {
                lags.extend(Some(seconds(begin - usual.max(before))).filter(|&lag| lag >= LEAST_LAG_S));
            }
        }
        lags.iter_mut().for_each(|lags| lags.sort_by(|a, b| b.total_cmp(a)));
        let habit = |lags: &Vec<f64>| lags.iter().skip(EXCUSED_CALLS).sum::<f64>();
        let (span, usual) = (seconds(last - first), median(lags.iter().map(habit).collect(), f64::total_cmp));
        let is_habitual = |lags: &Vec<f64>| habit(lags) > (LEAST_SHARE * span).max(TIMES_THE_USUAL * usual);

        let late = communicator.ranks.keys().zip(&lags).filter(|(_, lags)| is_habitual(lags));
        let mut ranks =
            Vec::from_iter(late.map(|(&rank, lags)| Latecomer { rank, calls: lags.len(), seconds: lags.iter().sum() }));
        ranks.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self { collectives: calls.len(), seconds: span, ranks }
    }
}

/// By the collectives' numbers.
fn begins(rank: &Rank, clocks: &Clocks) -> BTreeMap<u64, i128> {
    let calls = rank.record.calls.iter().filter(|call| call.state != CallState::Captured && collective(call).is_some());
    calls.map(|call| (call.number, clocks.common(rank, call.begin_ns))).collect()
}

/// The lower of two middle ones.
fn median<T: Copy>(mut values: Vec<T>, order: impl FnMut(&T, &T) -> std::cmp::Ordering) -> T {
    let middle = (values.len() - 1) / 2;
    *values.select_nth_unstable_by(middle, order).1
}
