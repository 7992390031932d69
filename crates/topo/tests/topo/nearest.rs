//! What is read from sysfs, and the order of NICs that follows.

use std::fs;

use oxccl_topo::{Machine, Nearness, Origin, Site};

use crate::support::*;

#[test]
fn nics_are_ordered_by_their_path() {
    let sysfs = Sysfs::new(&["0-3", "4-7"]);
    let outer = "80 80:01.0 81:00.0";
    sysfs.gpu(&format!("{outer} 82:00.0 83:00.0 84:00.0 85:00.0"), 1);
    sysfs.rdma("other_node", "00 00:01.0 01:00.0", 0, 800);
    sysfs.rdma("node", "70 70:01.0 71:00.0", 1, 400);
    sysfs.rdma("complex", "80 80:02.0 8f:00.0", 1, 400);
    sysfs.rdma("outer_switch", &format!("{outer} 82:01.0 8a:00.0"), 1, 400);
    sysfs.rdma("slow", &format!("{outer} 82:00.0 83:00.0 84:01.0 86:00.0"), 1, 25);
    sysfs.rdma("switch", &format!("{outer} 82:00.0 83:00.0 84:02.0 87:00.0"), 1, 400);
    let port = sysfs.rdma("down", &format!("{outer} 82:00.0 83:00.0 84:03.0 88:00.0"), 1, 400);
    sysfs.write(port.join("state"), "1: DOWN");
    let machine = sysfs.machine();
    assert_eq!(order(&machine, &Origin::Gpu(0)), "switch | slow | outer_switch | complex | node | other_node | down");
    assert_eq!(machine.routes(1)[0].nearness, Nearness::Switch(1));
    assert_eq!(machine.site(&Origin::Gpu(0)).fast_nic.unwrap(), "switch (400 Gb/s)");
}

#[test]
fn gpus_divide_the_nics_that_are_equally_near() {
    assert_eq!(shares(&server(1).machine()), ["0", "0", "1", "1", "2", "2", "3", "3"]);
    assert_eq!(shares(&server(2).machine()), ["0", "1", "2", "3", "4", "5", "6", "7"]);
    assert_eq!(shares(&server(3).machine())[..4], ["0", "1 2", "3", "4 5"]);
    assert_eq!(shares(&server(4).machine())[..4], ["0 1", "2 3", "4 5", "6 7"]);
    // The farther ones are divided too, in case the settings leave the nearest out.
    assert_eq!(order(&server(2).machine(), &Origin::Gpu(3)), "3 | 2 | 1 | 0 | 7 | 4 5 6");
}

#[test]
fn cpu_ranks_spread_over_their_nodes_nics() {
    let machine = server(2).machine();
    let first = |origin| machine.site(&origin).nic_names[0].join(" ").replace("mlx5_", "");
    for ranks in [[4, 5, 6, 7], [1, 3, 5, 7]] {
        let mut taken = ranks.map(|rank| first(on_cores(&[5, 13], rank, 8)));
        taken.sort();
        assert_eq!(taken, ["4", "5", "6", "7"], "{ranks:?}");
    }
    assert_eq!(first(on_cores(&[0], 0, 1)), "0 1 2 3");
    assert_eq!([0, 1].map(|rank| first(on_cores(&[3, 4], rank, 2))), ["0 1 2 3", "4 5 6 7"]);
}

#[test]
fn gpus_are_numbered_in_pci_order() {
    let sysfs = server(1);
    sysfs.device("00 00:1c.0 02:00.0", 0, "0x030000", "0x1a03");
    let machine = sysfs.machine();
    assert_eq!(machine.gpu_count(), 8);
    let numbers = ["0000:13:00.0", "00000000:24:00.0", "0000:44:00.0", "0000:02:00.0", "junk"];
    assert_eq!(numbers.map(|id| machine.gpu_number(id, [0; 16])), [Some(0), Some(3), Some(7), None, None]);
}

#[test]
fn the_slowest_link_on_a_path_limits_it() {
    let sysfs = server(2);
    let speeds = |machine: &Machine| (machine.peer_megabytes_per_s(0), machine.routes(8)[0].megabytes_per_s);
    assert_eq!(speeds(&sysfs.machine()), (Some(63_015), Some(50_000)));
    // The root's port is above both the GPU and its NIC.
    sysfs.write("devices/pci0000:10/0000:10:01.0/max_link_speed", "8.0 GT/s PCIe");
    assert_eq!(speeds(&sysfs.machine()), (Some(15_753), Some(50_000)));
    sysfs.write("bus/pci/devices/0000:15:00.0/max_link_width", "8");
    assert_eq!(speeds(&sysfs.machine()), (Some(15_753), Some(31_507)));
}

#[test]
fn ranks_on_one_nic_share_its_speed() {
    let speeds = |nics, ranks| Vec::from_iter(server(nics).machine().routes(ranks).iter().map(|it| it.megabytes_per_s));
    assert_eq!(speeds(1, 3), [Some(25_000), Some(25_000), Some(50_000)]);
    assert_eq!(speeds(2, 9)[..2], [Some(25_000), Some(50_000)]);
    // Two NICs are more than the GPU's own link carries.
    assert_eq!(speeds(4, 1), [Some(63_015)]);
}

#[test]
fn interfaces_and_unnamed_nics_have_paths() {
    let sysfs = Sysfs::new(&["0-3", "4-7"]);
    let ethernet = |path, node| sysfs.device(path, node, "0x020000", "0x8086");
    let (far, near, unplugged) = (ethernet("00 00:03.0", 0), ethernet("80 80:03.0", 1), ethernet("80 80:04.0", 1));
    let unnamed = ethernet("80 80:05.0", 1);
    sysfs.interface("eth0", &far, "200000", "up");
    sysfs.interface("eth1", &near.join("virtio2"), "25000", "up");
    sysfs.interface("eth2", &unplugged, "100000", "down");
    sysfs.interface("veth0", &sysfs.root().join("devices/virtual"), "400000", "up");
    let site = sysfs.machine().site(&on_cores(&[4], 0, 1));
    assert_eq!((site.socket_megabytes_per_s, site.fast_nic, site.nic_names.len()), (Some(3125), None, 0));
    assert_eq!(site.nic_paths, [near, unnamed, far, unplugged].map(|path| [path.display().to_string()]));
}

#[test]
fn a_device_has_one_path_and_software_rdma_is_not_fast() {
    let sysfs = Sysfs::new(&["0-3"]);
    sysfs.rdma("mlx5_0", "00 00:03.0", -1, 25);
    sysfs.interface("ib0", &sysfs.root().join("bus/pci/devices/0000:00:03.0").canonicalize().unwrap(), "-1", "up");
    sysfs.write("devices/virtual/infiniband/rxe0/ports/1/state", "4: ACTIVE");
    sysfs.write("devices/virtual/infiniband/rxe0/ports/1/rate", "100 Gb/sec (4X EDR)");
    sysfs.link("class/infiniband", &sysfs.root().join("devices/virtual/infiniband/rxe0"));
    let machine = sysfs.machine();
    let site = machine.site(&on_cores(&[0], 0, 1));
    assert_eq!((site.nic_paths.concat().len(), site.fast_nic, site.socket_megabytes_per_s), (1, None, None));
    assert_eq!(order(&machine, &on_cores(&[0], 0, 1)), "0 | rxe0");
}

#[test]
fn a_missing_or_garbled_sysfs_leaves_things_unknown() {
    assert_eq!(Machine::from_sysfs("/no/such/folder".as_ref()).site(&on_cores(&[], 0, 0)), Site::default());

    let sysfs = server(1);
    sysfs.link("class/net", "/no/such/interface".as_ref());
    sysfs.write("class/net/bonding_masters", "");
    let devices =
        Vec::from_iter(fs::read_dir(sysfs.root().join("bus/pci/devices")).unwrap().map(|it| it.unwrap().path()));
    for junk in ["", "Unknown", "-1", "255", "1e99 GT/s", "0-99999999999", "99999999999999999999999", "\u{fffd}é"] {
        sysfs.write("devices/system/node/node0/cpulist", junk);
        sysfs.write("class/infiniband/mlx5_0/ports/1/rate", junk);
        for (device, file) in
            devices.iter().flat_map(|it| ["numa_node", "max_link_speed", "max_link_width"].map(|f| (it, f)))
        {
            sysfs.write(device.join(file), junk);
        }
        assert_eq!(shares(&sysfs.machine()), ["0", "0", "1", "1", "2", "2", "3", "3"], "{junk}");
    }
}
