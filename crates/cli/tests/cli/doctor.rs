//! `oxccl doctor`. Its readings of made-up machines are tested beside their source.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::support::{Ended, oxccl, simulated, spoilt_driver};

struct Report(Value);

impl Report {
    #[track_caller]
    fn of(command: &mut Command, code: i32) -> Self {
        let ended = Ended::run(command.arg("--json")).expect(code, "");
        assert_eq!(ended.stderr, "");
        let report = Self(serde_json::from_str(&ended.stdout).unwrap());
        for finding in report.findings() {
            let is_fault = finding["verdict"] == "warning" || finding["verdict"] == "problem";
            assert_eq!(finding["remedy"].is_string(), is_fault, "{finding}");
        }
        report
    }

    fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    /// `words` are in its message or its remedy.
    #[track_caller]
    fn has(&self, check: &str, verdict: &str, words: &str) -> &Self {
        let says = |it: &Value| format!("{}; {}", it["message"].as_str().unwrap(), it["remedy"]).contains(words);
        let is_it = |it: &Value| it["check"] == check && it["verdict"] == verdict && says(it);
        assert!(self.findings().iter().any(is_it), "no {verdict} {check} with {words:?}: {:#}", self.0["findings"]);
        self
    }
}

/// Whatever NICs this machine has.
fn doctor() -> Command {
    let mut command = oxccl("doctor");
    command.env("NCCL_IB_DISABLE", "1").env("NCCL_NET_PLUGIN", "none");
    command
}

#[test]
fn a_sound_machine_passes_and_the_job_is_left_alone() {
    let (folder, rank_0) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let log = folder.path().join("job.log");
    fs::write(&log, "so far").unwrap();
    let mut command = doctor();
    command.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", &log).env("OXCCL_SECRET", "hunter2");
    command.env("NCCL_COMM_ID", rank_0.local_addr().unwrap().to_string());
    command.env("NCCL_TOPO_DUMP_FILE", folder.path().join("topology.xml")).env("RANK", "5");
    let text = Ended::run(&mut command).expect(0, "").stdout;
    for words in ["Settings\n", "job.log (environment)", "on the CPU is right", "over TCP is right", "\n0 problems, "] {
        assert!(text.contains(words), "{words}: {text}");
    }
    assert!(!text.contains("hunter2") && !text.contains("NCCL INFO"), "{text}");
    assert_eq!((fs::read_to_string(&log).unwrap(), fs::read_dir(&folder).unwrap().count()), ("so far".into(), 1));
    rank_0.set_nonblocking(true).unwrap();
    assert_eq!(rank_0.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn every_bad_setting_is_named_and_the_rest_is_still_checked() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("nccl.conf");
    fs::write(&file, "NCCL_MAX_CTAS=many\nNCCL_IB_TC=106\nNCCL_PROTO: LL\nNCCL_IB_HCS=mlx5\n").unwrap();
    let mut command = doctor();
    command.env("NCCL_CONF_FILE", &file).env("NCCL_ALGO", "Spiral").env("NCCL_TOPO_FILE", folder.path().join("no.xml"));
    command.env("OXCCL_DUMP_DIR", file.join("below a file"));
    command.envs([("NCCL_NVLS_ENABLE", "0"), ("nccl_debug", "info"), ("NCCL_NET_PLUGIN", "absent")]);
    let report = Report::of(command.env("NCCL_SOCKET_IFNAME", "nowhere").env("NCCL_NET", "IB"), 1);
    report
        .has("settings.value", "problem", &format!("NCCL_MAX_CTAS=many is not valid ({}:1)", file.display()))
        .has("settings.value", "problem", "NCCL_PROTO is not valid")
        .has("settings.value", "problem", "NCCL_ALGO=Spiral")
        .has("settings.value", "problem", "NCCL_TOPO_FILE=")
        .has("settings.value", "ok", &format!("NCCL_IB_TC=106 ({}:2)", file.display()))
        .has("settings.dumps", "warning", "Not a directory")
        .has("settings.unused", "note", "NCCL_NVLS_ENABLE (environment) has no effect")
        .has("settings.spelling", "warning", "did you mean NCCL_IB_HCA?")
        .has("settings.spelling", "warning", "did you mean NCCL_DEBUG?")
        .has("network.interfaces", "problem", "NCCL_SOCKET_IFNAME=nowhere matches no interface")
        .has("network.plugin", "problem", "libnccl-net-absent.so")
        .has("network.choice", "problem", "NCCL_NET=IB cannot be used")
        .has("collectives.host", "ok", "")
        .has("collectives.tcp", "ok", "");
    assert_eq!(report.0["problems"], 7);
    let settings = report.0["settings"].as_array().unwrap();
    assert!(
        settings.iter().any(|it| it["name"] == "NCCL_IB_TIMEOUT" && it["value"] == "20" && it["source"] == "default")
    );
}

#[test]
fn without_the_settings_only_the_limits_are_checked() {
    let report = Report::of(doctor().args(["--timeout", "0.000001"]), 1);
    report.has("settings.probe", "problem", "has not ended after 0.000001 s").has("limits.rest", "note", "");
    Ended::run(&mut oxccl("doctor --timeout 0")).expect(2, "--timeout");
}

#[test]
fn lowered_limits_are_found_and_really_tried() {
    let under = |resource, soft| {
        let mut command = doctor();
        let limit = Rlimit { current: Some(soft), ..getrlimit(resource) };
        // SAFETY: it only makes a system call.
        unsafe { command.pre_exec(move || Ok(setrlimit(resource, limit)?)) };
        command
    };
    Report::of(&mut under(Resource::Nofile, 256), 0).has("limits.descriptors", "warning", "about 48 peers");
    Report::of(&mut under(Resource::Fsize, 4096), 1).has("limits.file_size", "warning", "ulimit -f unlimited").has(
        "collectives.host",
        "problem",
        "mend the limits",
    );
    Report::of(&mut under(Resource::As, 16 << 30), 0).has("limits.address_space", "warning", "16 GiB");
}

#[test]
fn peer_access_is_really_tested() {
    let on = |gpus, access| {
        let mut command = simulated(doctor());
        let report = Report::of(
            command.arg("--timeout=300").env("OXCCL_SIM_GPUS", gpus).env("OXCCL_SIM_PEER_ACCESS", access),
            0,
        );
        report.has("collectives.gpus", "ok", &format!("on {gpus} GPUs")).has("collectives.gpu_hosts", "ok", "");
        report
    };
    on("2", "yes")
        .has("gpus.driver", "ok", "CUDA 12.0")
        .has("gpus.gpu", "ok", "GPU 1: Simulated GPU at ffff:a1:00.0")
        .has("collectives.peer_access", "ok", "every GPU");
    on("3", "broken").has("collectives.peer_access", "warning", "peer access is granted but does not work").has(
        "collectives.peer_access",
        "warning",
        "no pair works",
    );
}

#[test]
fn amds_gpus_are_examined_too() {
    Report::of(crate::hip::on_simulated_hip(doctor()).arg("--timeout=300").env("OXCCL_SIM_GPUS", "2"), 0)
        .has("gpus.driver", "ok", "HIP 6.3")
        .has("gpus.amd", "note", "GPU 1 has waves of 32")
        .has("collectives.peer_access", "ok", "every GPU");
}

#[test]
fn a_plugin_is_loaded_and_really_tried() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("libnccl-net-toy.so");
    let mut compile = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    compile.args(["-shared", "-fPIC", "-DVERSION=12", "table.c", "connection.c", "-o"]).arg(&plugin);
    assert!(compile.current_dir("../plugin/tests/plugin/c").status().unwrap().success());
    Report::of(simulated(doctor()).arg("--timeout=300").env("NCCL_NET_PLUGIN", plugin), 0)
        .has("network.choice", "ok", "over Toy (plugin v12")
        .has("network.gpu_direct", "ok", "")
        .has("collectives.network", "ok", "")
        .has("collectives.peer_access", "ok", "ranks on the GPU");
}

#[test]
fn a_sick_driver_is_reported_and_the_rest_is_still_checked() {
    let folder = tempfile::tempdir().unwrap();
    let driver = spoilt_driver("sick_driver", folder.path());
    let with = |sickness, seconds| {
        let mut command = simulated(doctor());
        command.args(["--timeout", seconds]).env("OXCCL_CUDA_LIBRARY", &driver).env("SICKNESS", sickness);
        Report::of(command.current_dir(&folder), 1)
    };
    // On a busy machine, the sound probes are slow too.
    let is_only_the_driver =
        |report: &Report| report.0["problems"] == 1 && report.0.to_string().contains("CUDA driver");
    let hang = ["1", "8", "64"].into_iter().map(|seconds| with("hang", seconds)).find(is_only_the_driver).unwrap();
    hang.has("gpus.probe", "problem", "starting the CUDA driver has not ended after").has("collectives.tcp", "ok", "");
    with("crash", "60").has("gpus.probe", "problem", "(signal: 6 (SIGABRT)").has(
        "gpus.probe",
        "problem",
        "\n> the driver's last words",
    );
    with("error", "60").has("gpus.probe", "problem", "start nvidia-fabricmanager").has("collectives.tcp", "ok", "");

    let mut command = simulated(doctor());
    command.env("OXCCL_NVRTC_LIBRARY", "/absent.so").env("OXCCL_CACHE_DIR", driver.join("below a file"));
    Report::of(&mut command, 1).has("gpus.compiler", "problem", "install NVRTC 12").has("gpus.cache", "warning", "");
}
