//! The suite that every transport passes.

use oxccl_contract::Suite;
use oxccl_core::Settings;

use crate::toy::{NEWEST, Toy, VERSIONS};

fn pass(toys: [&Toy; 2], largest_put: usize, seed: u64) {
    let [first, second] = toys.map(Toy::open);
    Suite::of_transports(&*first, &*second).largest_put(largest_put).seed(seed).run();
    assert!(toys[0].count("bytes_sent") > 4 * largest_put as i64);
}

#[test]
fn the_newest_version_keeps_the_contract() {
    let toy = Toy::new(NEWEST);
    pass([&toy, &toy], 6 << 20, 1);
}

#[test]
fn so_does_one_that_is_eager_balks_and_sends_little_at_once() {
    let toy = Toy::new(9).with("eager", 1).with("balks", 1).with("max_send_bytes", 20_001);
    pass([&toy, &toy], 1 << 20, 2);
    assert_eq!(toy.count("largest_send"), 20_001);
}

/// The two ends then have different numbers of lanes.
#[test]
fn so_does_the_oldest_with_a_newer_peer() {
    pass([&Toy::new(6).with("balks", 1), &Toy::new(11)], 1 << 20, 3);
}

#[test]
fn every_version_carries_notes_and_puts() {
    for toy in VERSIONS.map(Toy::new) {
        let (first, second) = (toy.open(), toy.open());
        let suite = Suite::of_transports(&*first, &*second).largest_put(256 << 10);
        suite.many_puts_go_both_ways_at_once();
        suite.delivered_notes_outlive_their_sender();
    }
}

#[test]
#[ignore = "it is for a real plugin, which NCCL_NET_PLUGIN names"]
fn an_installed_plugin_keeps_the_contract() {
    let settings = Settings::from_env().unwrap();
    let [first, second] = [(); 2].map(|()| oxccl_plugin::open(&settings, &[], 1, None).unwrap().1);
    eprintln!("testing {}", first.describe());
    Suite::of_transports(&*first, &*second).run();
}
