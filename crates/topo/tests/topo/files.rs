//! NCCL's topology files.

use oxccl_topo::{Machine, Nearness, Origin};

use crate::support::*;

/// Four GPUs and two NICs that all seem to be on one bus, as in a virtual machine.
fn flat() -> Sysfs {
    let sysfs = Sysfs::new(&["0-7"]);
    for slot in 1..=4 {
        sysfs.gpu(&format!("00 00:0{slot}.0"), -1);
    }
    sysfs.rdma("mlx5_0", "00 00:0a.0", -1, 200);
    sysfs.rdma("mlx5_1", "00 00:0b.0", -1, 200);
    sysfs
}

fn corrected(sysfs: &Sysfs, cpus: &str) -> Machine {
    let mut machine = sysfs.machine();
    machine.correct(&described(&format!("<system version='1'>{cpus}</system>")).unwrap());
    machine
}

const SWITCHES: &str = r#"
  <!-- The switches -- which the hypervisor hides -- have made-up ids. -->
  <cpu numaid="0" affinity="00000000,000000f0" arch="x86_64">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:00:01.0" class="0x030200" link_speed="8 GT/s" link_width="0"/>
      <pci busid="0000:00:03.0" class="0x030200" link_speed="" link_width=""/>
      <pci busid="0000:00:0B.0" class="0x020700" link_speed="32 GT/s PCIe/s" link_width="16"/>
      <pcilink target="ffff:ff:02.0"/>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="00000001,0000000f">
    <pci busid="ffff:ff:02.0">
      <pci busid="0000:00:02.0"/> <pci busid="0000:00:04.0"/> <pci busid="0000:00:0a.0"/>
      <pci busid="0000:00:05.0" class="0x030200"/> <pci busid="0000:00:0c.0" class="0x020700"/>
    </pci>
  </cpu>"#;

#[test]
fn a_file_adds_switches_but_no_devices() {
    let sysfs = flat();
    assert_eq!(shares(&sysfs.machine()), ["0", "0", "1", "1"]);
    let machine = corrected(&sysfs, SWITCHES);
    assert_eq!(shares(&machine), ["1", "0", "1", "0"]);
    assert_eq!([0, 2].map(|gpu| machine.peer_megabytes_per_s(gpu).unwrap()), [15_753, 15_753]);
    assert_eq!([0, 1].map(|gpu| machine.routes(2)[gpu].megabytes_per_s.unwrap()), [15_753, 25_000]);
    assert_eq!([4, 32].map(|core| order(&machine, &on_cores(&[core], 0, 1))), ["1 | 0", "0 | 1"]);
    assert_eq!(machine.site(&Origin::Gpu(0)).nic_paths.concat().len(), 2);
}

#[test]
fn what_a_file_leaves_out_moves_with_its_switch() {
    let sysfs = server(1);
    let machine = corrected(
        &sysfs,
        "<cpu numaid='1'><pci busid='0000:11:00.0'><pci busid='0000:45:00.0'/></pci></cpu>
         <cpu numaid='0'><pci busid='0000:15:00.0'/></cpu>",
    );
    assert_eq!(order(&machine, &Origin::Gpu(0)), "3 | 2 | 0 | 1");
    // This turns a branch of sysfs upside down, and then mentions a device within itself.
    let machine = corrected(
        &sysfs,
        "<cpu numaid='0'><pci busid='0000:13:00.0'>
         <pci busid='0000:11:00.0'><pci busid='0000:13:00.0'/></pci></pci></cpu>",
    );
    assert_eq!(shares(&machine)[..3], ["0", "0", "1"]);
}

#[test]
fn a_file_states_links_and_speeds() {
    let cpu = "<cpu numaid='0'>
        <pci busid='0000:00:01.0'><gpu sm='80'><nvlink target='fffffff:ffff:ff' count='12' tclass='0x068000'/>
            <nvlink target='0000:00:00.0' count='3' tclass='0x068001'/></gpu></pci>
        <pci busid='0000:00:0b.0'><nic><net name='mlx5_1' speed='400000' port='1'/></nic></pci></cpu>";
    let machine = corrected(&flat(), cpu);
    assert!(machine.to_xml().contains(r#"<nvlink target="ffff:ff:ff.0" count="12""#));
    let site = machine.site(&Origin::Gpu(0));
    assert_eq!((site.peer_megabytes_per_s, site.fast_nic.unwrap()), (Some(300_000), "mlx5_1 (400 Gb/s)".into()));
}

#[test]
fn a_file_alone_is_a_machine() {
    let machine =
        described(&format!("\u{feff}<?xml version='1.0'?>\r\n<system version='1'>{SWITCHES}</system>")).unwrap();
    let routes = machine.routes(3);
    assert_eq!(
        Vec::from_iter(routes.iter().map(|route| &route.nics[0])),
        ["0000:00:0b.0", "0000:00:0b.0", "0000:00:0c.0"]
    );
    assert_eq!((routes[1].nearness, routes[1].megabytes_per_s), (Nearness::Switch(1), Some(63_015 / 2)));
    assert!(server(1).machine().is_foreign_to(&machine) && !flat().machine().is_foreign_to(&machine));
    assert_eq!(described(" \n<!-- nothing -->\n"), Ok(Machine::default()));
}

#[test]
fn rccls_files_have_xgmi_and_partitions() {
    let gpu = |id: &str, peer: &str| {
        let link = format!("<xgmi target='0000:{peer}' count='2' tclass='0x120000'/>");
        format!("<pci busid='0000:{id}' class='0x120000' vendor='0x1002'><gpu gcn='gfx942'>{link}</gpu></pci>")
    };
    let gpus = [gpu("05:00.0", "06:00.0"), gpu("05:00.1", "05:00.0"), gpu("06:00.0", "05:00.0")].concat();
    let machine = described(&format!("<system version='2'><cpu numaid='-1'>{gpus}</cpu></system>")).unwrap();
    assert_eq!(machine.gpu_number("0000:05:00.1", [0; 16]), Some(1));
    assert_eq!([0, 1, 2].map(|gpu| machine.peer_megabytes_per_s(gpu).unwrap()), [50_000, 50_000, 100_000]);
}

#[test]
fn a_dump_reads_back_as_the_same_machine() {
    let sysfs = server(3);
    sysfs.rdma("odd<&\"name", "50 50:01.0 51:00.0", -1, 100);
    let (found, dump) = (sysfs.machine(), sysfs.machine().to_xml());
    let read = described(&dump).unwrap();
    assert_eq!((read.to_string(), read.routes(8), read.to_xml()), (found.to_string(), found.routes(8), dump));
    let mut merged = found.clone();
    merged.correct(&read);
    assert_eq!(merged, found);
}

/// Never write it again: it stands for the dumps that users have kept.
#[test]
fn a_dump_of_version_1_is_read_whole() {
    let dump = include_str!("version-1.xml");
    let machine = described(dump).unwrap();
    assert_eq!((machine.gpu_count(), machine.peer_megabytes_per_s(0)), (3, Some(350_000)));
    assert_eq!((machine.routes(1)[0].nearness, &*shares(&machine)[0]), (Nearness::Switch(1), "0"));
    assert_eq!(machine.to_xml(), dump);
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    let chained = |nth: u32| format!("<pci busid='{nth:x}:0:0.0'><pci busid='{:x}:0:0.0'/></pci>", nth + 1);
    let within = |text: &str| format!("<system version='1'>\n<cpu numaid='0'>\n{text}\n</cpu></system>");
    let gpu = |inner: &str| within(&format!("<pci busid='0:1:0.0'>{inner}</pci>"));
    for (text, wanted) in [
        ("\n\nNCCL_DEBUG=INFO".into(), "line 3: expected an element"),
        ("<graphs version='1'/>".into(), "line 1: <graphs> is not the <system>"),
        ("<system/>".into(), "<system> has no version"),
        ("<system version='3'/>".into(), "version=\"3\": expected 1"),
        ("<system version='1'>\n<cpu numaid='0'>".into(), "line 2: <cpu> is never closed"),
        ("<system version='1'><cpu numaid='0".into(), "line 1: "),
        ("<system version='1'/></cpu>".into(), "line 1: "),
        ("<system version='1'><cpu numaid='x'/></system>".into(), "numaid=\"x\": expected a whole number"),
        ("<system version='1'><cpu numaid='0' affinity='0-7'/></system>".into(), "affinity=\"0-7\""),
        (within("<pci busid='0:1:0.0'>"), "line 4: expected `</pci>`"),
        (within("<pci/>"), "line 3: <pci> has no busid"),
        (within("<pci busid=0000:01:00.0/>"), "line 3: "),
        (within("<pci busid='01:00'/>"), "line 3: <pci> has busid=\"01:00\": expected a PCI bus id"),
        (within("<pci busid='0:1:0.0' busid='0:2:0.0'/>"), "busid is given twice"),
        (within("<pci busid='0:1:0.0' link_speed='fast'/>"), "link_speed=\"fast\""),
        (within("<pci busid='0:1:0.0' link_width='x16'/>"), "link_width=\"x16\""),
        (within("<pci busid='&entity;'/>"), "entity"),
        (gpu("<gpu><nvlink target='0:2:0.0' count='99999999999'/></gpu>"), "<nvlink> has count="),
        (gpu("<nic><net name='a' speed='400G'/></nic>"), "<net> has speed=\"400G\": expected megabits"),
        (gpu(&"<gpu/>".repeat(257)), "more than 256 GPUs"),
        (within(&"<pci busid='0:1:0.0'>".repeat(4000)), "at most 32 deep"),
        (within(&String::from_iter((0..2000).map(chained))), "more than 28 PCI devices deep"),
        (within(&"<nic/>".repeat(4095)), "4096 elements"),
        (within(&format!("<pci busid='{}'/>", "0".repeat(5000))), "more than 4096 bytes"),
        (within(&" ".repeat(1 << 20)), "more than 1048576 bytes"),
    ] {
        let error = described(&text).unwrap_err();
        assert!(error.contains(wanted), "{wanted}: {error}");
    }
}

#[test]
fn no_part_of_a_file_passes_for_the_whole() {
    let text = format!("<system version='1'>{SWITCHES}</system>");
    for length in 1..text.len() {
        assert!(described(&text[..length]).is_err(), "{length}");
    }
}
