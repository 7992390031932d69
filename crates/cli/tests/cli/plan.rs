//! `oxccl plan`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{Ended, oxccl};

/// With none of the planner's settings, even in an `nccl.conf`.
fn plan(words: &str) -> Command {
    let mut command = oxccl(&format!("plan {words}"));
    let settings = ["OXCCL_ORDER", "NCCL_ALGO", "NCCL_PROTO", "NCCL_RINGS", "RCCL_TREES", "NCCL_TOPO_FILE"];
    command.envs(settings.map(|name| (name, "")));
    command
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&Ended::run(command.arg("--json")).expect(0, "").stdout).unwrap()
}

#[test]
fn a_plan_for_131072_ranks_is_explained() {
    let words = "all_reduce --hosts 16384 --ranks-per-host 8 --size 1G";
    let text = Ended::run(&mut plan(words)).expect(0, "").stdout;
    for wanted in ["131072 ranks", "Predicted", "bandwidth bound of 5.37 ms", "between hosts", "needs OXCCL_ORDER=any"]
    {
        assert!(text.contains(wanted), "{wanted}: {text}");
    }
    let report = json(&mut plan(words));
    assert_eq!(report["format_version"], 1);
    assert_eq!(report["alternatives"][0]["algorithm"], report["algorithm"]);
    let ratio = report["predicted_us"].as_f64().unwrap() / report["bound_us"].as_f64().unwrap();
    assert!((1.0..1.5).contains(&ratio), "{ratio}");
    assert!(report["sample"]["remote_peers"].as_u64().unwrap() <= 48);
}

#[test]
fn every_collective_is_planned_verified_and_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let collectives =
        "all_reduce all_reduce_bias reduce_scatter all_gather broadcast reduce all_to_all gather scatter barrier";
    for (collective, cluster) in
        collectives.split(' ').flat_map(|it| [(it, "7 --ranks-per-host 3,5 --domains 2"), (it, "1 --ranks-per-host 1")])
    {
        let file = folder.path().join(collective);
        let report =
            json(plan(&format!("{collective} --hosts {cluster} -s 1M -d half -o avg --verify --svg")).arg(&file));
        assert!(report["verified"]["steps"].as_u64().unwrap() > 0);
        let picture = fs::read_to_string(file).unwrap();
        assert!(picture.contains(report["algorithm"].as_str().unwrap()) && picture.ends_with("</svg>\n"));
        assert!(!picture.contains("NaN") && !picture.contains("inf"), "{picture}");
    }
}

#[test]
fn the_links_decide_the_bound() {
    let bound = |flags| {
        json(&mut plan(&format!("all_reduce --hosts 2 --ranks-per-host 1 -s 1000000 {flags}")))["bound_us"].clone()
    };
    assert_eq!([bound(""), bound("--network-bandwidth 12.5")], [20.0, 80.0]);
}

/// Two GPUs on NVSwitches, and a 200 Gb/s NIC on their PCIe switch.
const HOST: &str = r#"<system version="1"><cpu numaid="0"><pci busid="eeee:01:00.0">
  <pci busid="eeee:03:00.0"><gpu sm="90"><nvlink target="eeee:ff:00.0" count="18" tclass="0x068000"/></gpu></pci>
  <pci busid="eeee:02:00.0"><gpu sm="90"><nvlink target="eeee:ff:00.0" count="12" tclass="0x068000"/></gpu></pci>
  <pci busid="eeee:04:00.0"><nic><net name="mlx5_7" speed="200000" port="1"/></nic></pci>
</pci></cpu></system>"#;

#[test]
fn a_topology_gives_the_defaults_for_ranks_and_speeds() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, HOST).unwrap();
    let with_variable = |flags: &str| {
        let mut command = plan(&format!("all_reduce --hosts 3 -s 1M {flags}"));
        command.env("NCCL_TOPO_FILE", file.path());
        command
    };
    let figures = |command: &mut Command| {
        let report = json(command);
        [&report["ranks"], &report["links"][0]["bandwidth_gbps"], &report["links"][1]["bandwidth_gbps"]]
            .map(|figure| figure.as_f64().unwrap())
    };
    assert_eq!(figures(&mut with_variable("")), [6.0, 300.0, 12.5]);
    assert_eq!(figures(&mut with_variable("--ranks-per-host 4")), [12.0, 150.0, 6.25]);
    assert_eq!(figures(&mut with_variable("--host-bandwidth 7 --network-bandwidth 3")), [6.0, 7.0, 3.0]);
    assert_eq!(figures(with_variable("--topology").arg(file.path()).env("NCCL_TOPO_FILE", "/")), [6.0, 300.0, 12.5]);
    let text = Ended::run(&mut with_variable("")).expect(0, "").stdout;
    let row = text.lines().find(|line| line.contains("eeee:03:00.0")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace()).join(" "), "1 eeee:03:00.0 450.0 12.5 mlx5_7 (same switch)");
    assert_eq!(json(&mut plan("barrier --hosts 2 --topology local"))["topology"]["source"], "this machine");

    fs::write(&file, &HOST[..100]).unwrap();
    Ended::run(&mut with_variable(""))
        .expect(1, &format!("NCCL_TOPO_FILE={} is not valid: line 2", file.path().display()));
}

#[test]
fn settings_come_from_the_environment_and_then_from_nccl_conf() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("nccl.conf");
    let command = |conf: &str| {
        fs::write(&file, conf).unwrap();
        let mut command = plan("all_reduce --hosts 6 --ranks-per-host 2 --size 1M");
        command.env("NCCL_CONF_FILE", &file).env_remove("NCCL_ALGO").env_remove("OXCCL_ORDER").env_remove("RCCL_TREES");
        command
    };
    let conf = "NCCL_ALGO=tree;allreduce:ring\r\nOXCCL_ORDER=any\r\n";
    let ring = |report: Value| {
        report["alternatives"].as_array().unwrap().iter().find(|it| it["algorithm"] == "ring").unwrap()["excluded"]
            .clone()
    };
    assert_eq!(ring(json(&mut command(conf))), Value::Null);
    assert_eq!(ring(json(command(conf).env("OXCCL_ORDER", "fixed"))), "needs OXCCL_ORDER=any");
    assert_eq!(ring(json(command(conf).env("NCCL_ALGO", "^ring"))), "left out by NCCL_ALGO");
    Ended::run(&mut command("\nRCCL_TREES=(0(x))")).expect(1, "nccl.conf:2): expected a number, not `x`");
}

#[test]
fn bad_input_is_named() {
    for (words, code, message) in [
        ("sendrecv --hosts 2 -s 1M", 2, "expected one of all_reduce"),
        ("all_reduce --hosts 0 -s 1M", 2, "--hosts"),
        ("all_reduce --hosts 2 --ranks-per-host 8,65 -s 1M", 2, "--ranks-per-host"),
        ("all_reduce --hosts 2 -s 1M -d all", 2, "expected one of int8"),
        ("all_reduce --hosts 2 -s 1M --network-bandwidth 400Gb", 2, "gigabytes a second"),
        ("all_reduce --hosts 2 -s 1M --network-latency nan", 2, "microseconds"),
        ("all_reduce --hosts 2", 1, "needs a --size"),
        ("all_gather --hosts 2 -s 63", 1, "at least 64, which is one f32 for each of 16 ranks"),
        ("all_reduce --hosts 1000000 -s 1M", 1, "at most 1048576 ranks"),
        ("all_reduce --hosts 2 -s 1M --domains 3", 1, "--domains 3 is more than --hosts 2"),
        ("reduce --hosts 2 -s 1M -r 16", 1, "root 16 is out of range"),
        ("all_gather --hosts 64 -s 1M --scratch 100", 1, "scratch"),
        ("all_to_all --hosts 16384 -s 1G --verify", 1, "--verify takes up to"),
        ("barrier --hosts 2 --topology /", 1, "--topology /: cannot read it"),
        ("barrier --hosts 2 --svg /", 1, "cannot write /"),
    ] {
        Ended::run(&mut plan(words)).expect(code, message);
    }
    Ended::run(plan("barrier --hosts 2").env("NCCL_ALGO", "Rign")).expect(1, "NCCL_ALGO=Rign is not valid");
}
