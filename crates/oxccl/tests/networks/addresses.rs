//! Finding an address that connects.

use crate::lab::{all_do, check_sums, hosts, join, join_and_sum, sum};

crate::tests!(
    ipv4,
    ipv6,
    link_local_ipv6_alone,
    one_host_has_only_ipv6,
    bridges_and_black_holes_are_passed_over,
    what_was_tried_is_listed,
    the_settings_choose_the_network,
    a_maker_need_not_be_a_rank_but_must_live,
    containers_on_one_machine_get_one_hosts_bits,
    a_used_id_leaves_no_thread_or_socket,
    no_process_of_256_holds_connections_to_all,
);

fn ipv4() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"]);
    let ranks = [0, 1, 1, 2, 0].map(|host| hosts[host].start(""));
    join_and_sum(&ranks);
    // A split needs no maker.
    all_do(&ranks, |rank| format!("split {}", rank.min(1)));
    let [maker, rest @ ..] = ranks;
    drop(maker);
    all_do(&rest, |_| "split 0".into());
    check_sums(&rest);
}

fn ipv6() {
    join_and_sum(&hosts(["fd00::1/64", "fd00::2/64", "fd00::3/64"]).map(|host| host.start("")));
}

fn link_local_ipv6_alone() {
    let hosts = hosts(["fe80::1/64", "fe80::2/64"]);
    join_and_sum(&hosts.each_ref().map(|host| host.start("")));
    let ranks = hosts.each_ref().map(|host| host.start("NCCL_COMM_ID=[fe80::1%eth0]:5000"));
    all_do(&ranks, |rank| format!("join own {rank} 2"));
}

fn one_host_has_only_ipv6() {
    let hosts = hosts(["10.0.0.1/24 fd00::1/64", "fd00::2/64", "10.0.0.3/24 fd00::3/64"]);
    for order in [[0, 1, 2], [1, 2, 0]] {
        join_and_sum(&order.map(|host| hosts[host].start("")));
    }
}

fn bridges_and_black_holes_are_passed_over() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"]);
    for (number, host) in hosts.iter().enumerate() {
        host.add_interface("docker0", "172.17.0.1/16");
        // These two come first. One is the same everywhere, and packets vanish in the other.
        host.add_interface("ib0", "192.168.0.1/24");
        host.add_interface("ib1", &format!("10.9.0.{}/24", number + 1));
        host.sh("ip link set ib1 arp off");
    }
    join_and_sum(&hosts.map(|host| host.start("")));
}

fn what_was_tried_is_listed() {
    let hosts = hosts(["10.0.0.1/24 fd00::1/64", "10.0.0.2/24"]);
    hosts.iter().for_each(|host| host.add_interface("docker0", "172.17.0.1/16"));
    hosts[1].sh("ip link set eth0 arp off");
    hosts[0].cut_off();
    let [maker, rank] = hosts.map(|host| host.start("OXCCL_SILENCE_TIMEOUT=1"));
    let answer = rank.tell(&format!("join {} 1 2", maker.tell("make").answer())).says(&["System: rank 1 cannot"]);
    let reasons = [("10.0.0.1:", "no answer"), ("[fd00::1]:", "no route"), ("172.17.0.1:", "has that address too")];
    for (address, reason) in reasons {
        assert!(answer.split("), ").any(|part| part.contains(address) && part.contains(reason)), "{answer}");
    }
}

fn the_settings_choose_the_network() {
    let hosts = hosts(["10.0.0.1/24 fd00::1/64", "10.0.0.2/24 fd00::2/64"]);
    hosts[0].add_interface("eth1", "10.9.0.1/24");
    for settings in ["NCCL_SOCKET_IFNAME==eth0", "NCCL_SOCKET_IFNAME=^eth1", "NCCL_SOCKET_FAMILY=AF_INET6"] {
        join_and_sum(&hosts.each_ref().map(|host| host.start(settings)));
    }
    for (makers, ours, expected) in [
        ("NCCL_SOCKET_IFNAME=eth1", "", "tried 10.9.0.1:"),
        ("NCCL_SOCKET_FAMILY=AF_INET", "NCCL_SOCKET_FAMILY=AF_INET6", "NCCL_SOCKET_FAMILY rules it out"),
        ("", "NCCL_SOCKET_IFNAME=ib", "InvalidUsage: NCCL_SOCKET_IFNAME=ib matches no interface"),
    ] {
        let maker = hosts[0].start(makers);
        hosts[1].start(ours).tell(&format!("join {} 1 2", maker.tell("make").answer())).says(&[expected]);
    }
    hosts[0].start("NCCL_SOCKET_IFNAME=ib").tell("make").says(&["NCCL_SOCKET_IFNAME=ib", "eth1 (10.9.0.1)"]);
}

fn a_maker_need_not_be_a_rank_but_must_live() {
    let [maker, ranks @ ..] = hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"]).map(|host| host.start(""));
    let [first, second] = [(); 2].map(|()| maker.tell("make").answer());
    all_do(&ranks, |rank| format!("join {first} {rank} 2"));
    maker.tell("fork").says(&["done"]);
    drop(maker);
    check_sums(&ranks);
    ranks[0].tell(&format!("join {second} 0 2")).says(&["Remote: rank 0 cannot reach the process that made the"]);
}

fn containers_on_one_machine_get_one_hosts_bits() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24"]);
    let mut ranks = [0, 1, 2, 2, 1].map(|host| hosts[host].start_under("unshare --pid --kill-child --mount-proc"));
    join(&ranks);
    // As hosts of their own they would get other bits.
    ranks.iter().for_each(|rank| _ = rank.tell(&sum(&ranks, 999)));
    ranks.iter().for_each(|rank| _ = rank.says(&["wrong bits"]));
    ranks.iter_mut().for_each(|rank| rank.host = 0);
    check_sums(&ranks);
}

fn a_used_id_leaves_no_thread_or_socket() {
    let ranks = hosts(["10.0.0.1/24", "10.0.0.2/24"]).map(|host| host.start(""));
    let held = |rank: usize| (ranks[rank].tell("threads").answer(), ranks[rank].sockets());
    let before = held(0);
    join_and_sum(&ranks);
    all_do(&ranks, |_| "leave".into());
    // A thread that has been joined is listed for a moment longer.
    assert!((0..10_000).any(|_| [held(0), held(1)].iter().all(|now| *now == before)), "{:?}", [held(0), held(1)]);
    ranks[0].tell("make").answer();
    let with_one = held(0);
    (0..100).for_each(|_| _ = ranks[0].tell("make").answer());
    assert_eq!(held(0), with_one);
}

/// The limit on open files holds at every moment of set-up, which a count could not show.
fn no_process_of_256_holds_connections_to_all() {
    let hosts = hosts(["10.0.0.1/24", "10.0.0.2/24"]);
    let start = |number: usize| {
        let mut rank = hosts[number / 192].start_under(&format!("NCCL_HOSTID={} prlimit --nofile=128", number / 8));
        rank.host = number / 8;
        rank
    };
    let ranks: Vec<_> = (0..256).map(start).collect();
    join(&ranks);
    let order = sum(&ranks, 257);
    all_do(&ranks, |_| order.clone());
    let most = ranks.iter().map(|rank| rank.sockets()).max().unwrap();
    assert!(most <= 96, "{most} sockets");
}
