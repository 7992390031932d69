//! Lost packets, lost hosts, and processes that stop or end.

use std::thread;
use std::time::{Duration, Instant};

use crate::lab::{Host, Rank, all_do, check_sums, hosts, join, join_and_sum, sum};

crate::tests!(
    lost_packets_change_no_bit,
    a_partition_is_named,
    a_partition_during_set_up_is_named,
    survivors_need_neither_the_ids_maker_nor_a_silent_host,
    a_host_that_is_back_is_not_lost,
    a_stopped_process_is_late_and_not_lost,
    a_forked_child_does_not_hide_a_death,
    stray_connections_do_not_disturb_set_up,
);

const SILENCE: Duration = Duration::from_secs(3);

fn three_hosts() -> [Host; 3] {
    hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"])
}

fn impatient(host: &Host) -> Rank {
    host.start(&format!("OXCCL_SILENCE_TIMEOUT={}", SILENCE.as_secs()))
}

fn lost_packets_change_no_bit() {
    // Where the kernel has no netem, a filter draws a number and drops one packet in 32.
    const FILTER: &str = "4,32 0 0 4294963256,53 0 1 134217728,6 0 0 0,6 0 0 2";
    let hosts = three_hosts();
    for host in &hosts {
        host.sh(&format!(
            "ip link set eth0 gso_max_segs 1; tc qdisc add dev eth0 root netem loss 3% || \
             (tc qdisc add dev eth0 ingress && tc filter add dev eth0 ingress bpf da bytecode \"{FILTER}\")"
        ));
    }
    let ranks = [0, 1, 2, 0].map(|host| hosts[host].start(""));
    join_and_sum(&ranks);
    assert!(ranks.iter().all(|rank| rank.tcp_counter("RetransSegs") > 0));
    assert!(ranks.iter().any(|rank| rank.tell("links").answer() == "retries true, errors []"));
}

fn a_partition_is_named() {
    let hosts = three_hosts();
    let ranks = hosts.each_ref().map(impatient);
    join_and_sum(&ranks);
    hosts[2].cut_off();
    let start = Instant::now();
    ranks.iter().for_each(|rank| _ = rank.tell(&sum(&ranks, 300_007)));
    ranks[..2].iter().for_each(|rank| _ = rank.says(&["Remote", "rank 2", "silent"]));
    ranks[2].says(&["Remote", "silent"]);
    assert!(ranks[..2].iter().any(|rank| rank.tell("links").answer().ends_with("errors [2]")));
    assert!(start.elapsed() < Duration::from_secs(20), "the setting has not replaced the default of 25 s");
}

fn a_partition_during_set_up_is_named() {
    let hosts = three_hosts();
    let ranks = hosts.each_ref().map(impatient);
    let id = ranks[0].tell("make").answer();
    // The first to come is at the top of the tree, and has accepted the two others' connections.
    for (rank, connections) in [(1, 0), (0, 1), (2, 2)] {
        ranks[rank].tell(&format!("join {id} {rank} 4"));
        wait_until(|| ranks[0].tcp_counter("PassiveOpens") > 0 && ranks[1].tcp_counter("PassiveOpens") >= connections);
        thread::sleep(Duration::from_millis(500));
    }
    hosts[2].cut_off();
    ranks[..2].iter().for_each(|rank| _ = rank.says(&["Remote", "rank 2", "silent"]));
}

fn survivors_need_neither_the_ids_maker_nor_a_silent_host() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24", "10.0.0.4/24"]);
    // The last takes the place of those that are lost.
    let ranks = [0, 1, 2, 3, 2, 0].map(|host| impatient(&hosts[host]));
    join_and_sum(&ranks[..5]);
    ranks[0].signal(libc::SIGKILL);
    hosts[1].cut_off();
    let (survivors, newcomer) = (&ranks[2..5], &ranks[5]);
    survivors.iter().for_each(|rank| _ = rank.tell(&sum(&ranks[..5], 7)).tell("recover"));
    survivors.iter().for_each(|rank| _ = (rank.says(&["Remote"]), rank.says(&["lost [0, 1]"])));
    check_sums(survivors);
    // No matchmaker is left. A hub has a thread more than the attendant.
    wait_until(|| ranks[2].tell("threads").answer().parse::<usize>().unwrap() <= 3);

    let id = survivors[1].tell("make").answer();
    newcomer.tell(&format!("join {id} 3 4"));
    all_do(survivors, |rank| format!("grow {} 4", if rank == 1 { &id } else { "none" }));
    newcomer.says(&["done"]);
    check_sums(&ranks[2..]);
}

fn a_host_that_is_back_is_not_lost() {
    let hosts = three_hosts();
    let ranks = hosts.each_ref().map(impatient);
    join_and_sum(&ranks);
    hosts[2].cut_off();
    ranks.iter().for_each(|rank| _ = rank.tell(&sum(&ranks, 300_007)));
    ranks.iter().for_each(|rank| _ = rank.says(&["Remote", "silent"]));
    hosts[2].reconnect();
    hosts.iter().for_each(|host| host.sh("ip neigh flush all"));
    ranks.iter().for_each(|rank| _ = rank.tell("recover"));
    ranks.iter().for_each(|rank| _ = rank.says(&["lost []"]));
    check_sums(&ranks);
}

fn a_stopped_process_is_late_and_not_lost() {
    // Stopped before it joins, before it has links, and with its buffers filling up.
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24"]);
    let pairs = [(); 3].map(|()| hosts.each_ref().map(impatient));
    join(&pairs[1]);
    join_and_sum(&pairs[2]);
    let id = pairs[0][0].tell("make").answer();
    for (number, pair) in pairs.iter().enumerate() {
        pair[0].signal(libc::SIGSTOP);
        let order = |rank| if number == 0 { format!("join {id} {rank} 2") } else { sum(pair, 4_000_000) };
        (0..2).for_each(|rank| _ = pair[rank].tell(&order(rank)));
    }
    thread::sleep(2 * SILENCE);
    for pair in &pairs {
        assert!(pair[1].is_waiting());
        pair[0].signal(libc::SIGCONT);
        pair.iter().for_each(|rank| _ = rank.says(&["done"]));
    }
}

fn a_forked_child_does_not_hide_a_death() {
    let hosts = three_hosts();
    for has_links in [false, true] {
        let ranks = hosts.each_ref().map(|host| host.start(""));
        if has_links {
            join_and_sum(&ranks)
        } else {
            join(&ranks)
        }
        all_do(&ranks[2..], |_| "fork".into());
        ranks[2].signal(libc::SIGKILL);
        ranks[..2].iter().for_each(|rank| _ = rank.tell(&sum(&ranks, 7)));
        ranks[..2].iter().for_each(|rank| _ = rank.says(&["Remote", "rank 2"]));
    }
}

fn stray_connections_do_not_disturb_set_up() {
    let [ranks @ .., stray] = three_hosts().map(|host| host.start("NCCL_COMM_ID=10.0.0.1:5000"));
    ranks[0].tell("join own 0 2");
    (0..20).for_each(|_| _ = stray.tell("stray 10.0.0.1:5000").says(&["done"]));
    ranks[1].tell("join own 1 2");
    ranks.iter().for_each(|rank| _ = rank.says(&["done"]));
    all_do(&ranks, |_| sum(&ranks, 7));
}

fn wait_until(condition: impl Fn() -> bool) {
    assert!((0..6000).any(|_| (thread::sleep(Duration::from_millis(10)), condition()).1));
}
