//! The scheduler, on made-up times.

use std::time::{Duration, Instant};

use super::settings;
use crate::scheduler::Scheduler;

const SPLIT: &str = "NCCL_IB_SPLIT_DATA_ON_QPS=1";
const MIB: usize = 1 << 20;

struct Bench {
    scheduler: Scheduler,
    now: Instant,
}

impl Bench {
    fn cast(lanes: usize, variables: &str) -> Self {
        let now = Instant::now();
        Self { scheduler: Scheduler::new(lanes, &settings(variables).rdma, true, now), now }
    }

    /// Each lane completes `rounds` writes, a millisecond apart, so many microseconds later than the wire explains.
    fn measure(&mut self, delays: &[u64], rounds: usize) -> &mut Self {
        for (lane, &delay) in (0..rounds).flat_map(|_| delays.iter().enumerate()) {
            self.now += Duration::from_millis(1);
            let on_the_wire = Duration::from_micros(5 * (lane as u64 + 1));
            self.scheduler.measure(lane, on_the_wire + Duration::from_micros(delay), on_the_wire, self.now);
        }
        self
    }

    /// How many of 100 short messages each lane gets.
    fn percents<const LANES: usize>(&mut self) -> [usize; LANES] {
        let mut counts = [0; LANES];
        (0..10_000).for_each(|_| counts[self.scheduler.pick(1000)] += 1);
        counts.map(|count| (count + 50) / 100)
    }

    fn shares(&mut self, len: usize) -> Vec<(usize, usize)> {
        let mut shares = Vec::new();
        self.scheduler.divide(len, &mut shares);
        shares
    }
}

#[test]
fn weights_go_inversely_with_delay() {
    assert_eq!(Bench::cast(3, "").percents(), [33, 33, 33]);
    assert_eq!(Bench::cast(3, "").measure(&[10, 20, 20], 5).percents(), [50, 25, 25]);
    // The means are 20 and 40, and the best lane's lowest sample is 10.
    assert_eq!(Bench::cast(2, "").measure(&[10, 40], 1).measure(&[30, 40], 1).percents(), [75, 25]);
}

#[test]
fn the_worst_lane_is_still_measured() {
    assert_eq!(Bench::cast(2, "").measure(&[10, 10_000_000], 1).percents(), [99, 1]);
}

#[test]
fn weights_wait_for_every_lane_and_for_their_interval() {
    assert_eq!(Bench::cast(3, "").measure(&[10, 90], 5).percents(), [33, 33, 33]);
    let mut bench = Bench::cast(2, "RCCL_IB_QP_SCHED_UPDATE_INTERVAL=20000");
    assert_eq!(bench.measure(&[10, 90], 9).percents(), [50, 50]);
    assert_eq!(bench.measure(&[10, 90], 1).percents(), [90, 10]);
}

#[test]
fn a_lane_that_recovers_is_forgiven_by_a_reset_or_a_moving_average() {
    let recovered = |variables| Bench::cast(2, variables).measure(&[10, 170], 50).measure(&[10, 10], 50).percents();
    assert_eq!(recovered("RCCL_IB_QP_SCHED_RESET_INTERVAL=0"), [90, 10]);
    assert_eq!(recovered("RCCL_IB_QP_SCHED_RESET_INTERVAL=120"), [50, 50]);
    assert_eq!(recovered("RCCL_IB_QP_SCHED_WEIGHT=0.5"), [50, 50]);
}

#[test]
fn the_switches_turn_the_weights_off() {
    let percents = |variables: &str| Bench::cast(2, variables).measure(&[10, 90], 5).percents();
    assert_eq!(percents("RCCL_IB_QP_SCHED_ENABLE=0"), [50, 50]);
    assert_eq!(percents(&format!("{SPLIT} RCCL_IB_QP_SCHED_WRR_ENABLE=0")), [50, 50]);
    assert_eq!(percents("RCCL_IB_QP_SCHED_WRR_ENABLE=0"), [90, 10]);
}

#[test]
fn a_long_message_is_divided_by_weight() {
    let mut bench = Bench::cast(2, SPLIT);
    bench.measure(&[10, 30], 1);
    assert_eq!(bench.shares(MIB + 1), [(0, 3 * MIB / 4 + 128), (1, MIB / 4 - 127)]);
    assert_eq!(bench.shares(128 << 10).len(), 2);
    assert_eq!(bench.shares((128 << 10) - 1).len(), 1);
    assert_eq!(Bench::cast(2, "").shares(MIB).len(), 1);
    // No share is empty.
    assert_eq!(Bench::cast(3, &format!("{SPLIT} RCCL_IB_QP_SCHED_SPLIT_DATA_MIN=1")).shares(130), [(0, 128), (2, 2)]);
}

#[test]
fn a_closed_lane_gets_nothing() {
    let mut bench = Bench::cast(3, SPLIT);
    bench.measure(&[1, 10, 30], 1).scheduler.close(0);
    assert_eq!(bench.percents(), [0, 75, 25]);
    assert_eq!(bench.shares(MIB), [(1, 3 * MIB / 4), (2, MIB / 4)]);
}
