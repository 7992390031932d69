//! Finding ports, the contract of every transport, and the use of several lanes.

use std::time::Duration;

use oxccl_contract::Suite;
use oxccl_core::ErrorKind;
use oxccl_transport::{Key, Sleep};

use super::spy;
use super::support::*;
use crate::tests::settings;
use crate::verbs::abi::WRITE;

fn keeps_the_contract(devices: [&[&str]; 2], variables: &str, largest_put: usize) {
    let nearest = devices.map(|names| [names.iter().map(|name| name.to_string()).collect()]);
    let [first, second] = nearest.map(|nearest| crate::open(&settings(variables), &nearest).unwrap());
    Suite::of_transports(&*first, &*second).largest_put(largest_put).patience(PATIENCE).run();
}

#[test]
fn one_lane_keeps_the_contract() {
    in_guest!();
    keeps_the_contract(ONE_RAIL, "", 640 << 10);
}

#[test]
fn weighted_lanes_on_two_rails_keep_the_contract() {
    in_guest!();
    let variables = "NCCL_NET=IB-CAST NCCL_IB_QPS_PER_CONNECTION=2 NCCL_IB_SPLIT_DATA_ON_QPS=1 \
        RCCL_IB_QP_SCHED_SPLIT_DATA_MIN=4096";
    keeps_the_contract(TWO_RAILS, variables, 128 << 10);
}

#[test]
fn the_nearest_allowed_ports_are_taken() {
    in_guest!();
    let open = |variables: &str, nearest: &[&[&str]]| {
        let nearest: Vec<_> = nearest.iter().map(|group| group.iter().map(|name| name.to_string()).collect()).collect();
        crate::open(&settings(&format!("{variables} NCCL_IB_HCA=rxe")), &nearest).map(|rdma| rdma.describe())
    };
    assert_eq!(open("", &[]).unwrap(), "IB (rxe0:1, rxe1:1)");
    assert_eq!(open("NCCL_NET=ib-Cast", &[&["absent"], &["rxe1"], &["rxe0"]]).unwrap(), "IB-CAST (rxe1:1)");
    assert_eq!(open("NCCL_IB_HCA==rxe0:1", &[&["rxe1"]]).unwrap(), "IB (rxe0:1)");
    assert_eq!(open("NCCL_IB_MERGE_NICS=0", &[&["rxe1", "rxe0"]]).unwrap(), "IB (rxe1:1)");
    assert_eq!(open("NCCL_IB_ADDR_RANGE=192.0.2.2/32", &[]).unwrap(), "IB (rxe1:1)");
    for variable in ["NCCL_IB_DISABLE=1", "NCCL_IB_HCA=rxe0:2", "NCCL_IB_GID_INDEX=9", "NCCL_IB_PKEY=900"] {
        let error = open(variable, &[]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.message().contains(variable.split('=').next().unwrap()), "{error}");
    }
}

/// Neither end's settings may send it down a path that the other does not take.
#[test]
fn ends_may_differ_in_ports_and_settings() {
    in_guest!();
    let (source, target) = (Pages::host(5 << 19), Pages::host(5 << 19));
    let theirs = "NCCL_NET=IB-CAST NCCL_IB_QPS_PER_CONNECTION=3 NCCL_IB_GID_INDEX=1 NCCL_IB_TC=32";
    let mut pair = Pair::new([&["rxe0"], &["rxe1", "rxe0"]], ["NCCL_IB_SPLIT_DATA_ON_QPS=1", theirs]);
    let _held = [source.register(&pair.transports[0], []), target.register(&pair.transports[1], [])];
    pair.carry(0, (&source, 0..5 << 19), (&target, 0));
    let writes = spy::take(WRITE);
    assert!((0..6).all(|lane| writes.iter().filter(|write| write.lane == lane).count() == 3), "{writes:?}");
    target.scramble();
    pair.carry(1, (&target, 1..1 << 20), (&source, 3));
}

#[test]
fn an_idle_channel_sleeps_until_it_is_woken() {
    in_guest!();
    let target = Pages::host(4096);
    let mut pair = Pair::new(TWO_RAILS, [""; 2]);
    pair.offer(0, Key(1, 1), target.memory).unwrap();
    pair.try_events([0, 0]).unwrap();
    pair.ends[0].poll_for(Duration::from_millis(50)).unwrap();
    let mut sleep = Sleep::default();
    pair.ends[0].channel.prepare_sleep(&mut sleep).unwrap();
    assert_eq!((sleep.readable.len(), sleep.limit), (2, None));
}

#[test]
fn cast_moves_traffic_off_a_slow_rail() {
    in_guest!();
    const LEN: usize = 4096;
    let (link, source, target) = (Link::new(), Pages::host(8 * LEN), Pages::host(8 * LEN));
    link.impair("delay 150ms");
    let slow_puts_of_24 = |net| {
        // The slow rail is the second, so that only puts take it.
        let mut pair = link.pair_as_spare(net);
        let _held = [source.register(&pair.transports[0], []), target.register(&pair.transports[1], [])];
        for round in 0..4 {
            source.scramble();
            for index in 0..8 {
                pair.offer(1, Key(round, index as u64), target.memory.part(index * LEN, LEN)).unwrap();
                pair.put(0, Key(round, index as u64), source.memory.part(index * LEN, LEN)).unwrap();
            }
            pair.try_events([8, 8]).unwrap();
            assert!(source.read() == target.read());
            if round == 0 {
                spy::take(WRITE);
            }
        }
        spy::take(WRITE).iter().filter(|write| write.lane == 1).count()
    };
    assert_eq!(slow_puts_of_24("NCCL_NET=IB"), 12);
    let weighted = slow_puts_of_24("NCCL_NET=ib-cast");
    assert!(weighted < 9, "{weighted}");
}
