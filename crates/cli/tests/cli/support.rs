//! Running the built binary, and reading what it prints.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const COLLECTIVES: [&str; 11] = [
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "reduce",
    "all_to_all",
    "gather",
    "scatter",
    "all_reduce_bias",
    "all_to_all_v",
    "sendrecv",
];

/// The command with `words` as its arguments, on the CPU unless told otherwise.
pub fn oxccl(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    // A hang becomes a failure.
    command.args(words.split_whitespace()).env("OXCCL_DEVICE", "cpu").env("OXCCL_TIMEOUT", "60");
    command.env("NCCL_SOCKET_IFNAME", "=lo");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// `command` on the simulated GPU.
pub fn simulated(mut command: Command) -> Command {
    command.envs(["OXCCL_CUDA_LIBRARY", "OXCCL_NVRTC_LIBRARY"].map(|name| (name, oxccl_sim::library())));
    command.env("OXCCL_DEVICE", "auto").env("OXCCL_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    command
}

/// The simulated driver, with the functions of one of our C++ files in place of its own.
pub fn spoilt_driver(name: &str, folder: &Path) -> PathBuf {
    let driver = folder.join(format!("lib{name}.so"));
    let mut compile = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
    compile
        .args(["-shared", "-fPIC", "-fno-optimize-sibling-calls", &format!("tests/cli/{name}.cpp"), "-o"])
        .arg(&driver);
    assert!(compile.arg("-Wl,--no-as-needed").arg(oxccl_sim::library()).arg("-ldl").status().unwrap().success());
    driver
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    pub fn run(command: &mut Command) -> Self {
        Self::wait(command.spawn().unwrap())
    }

    /// Returns only once every process that holds the output pipes has ended.
    pub fn wait(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn expect(self, code: i32, in_stderr: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(in_stderr), "not {code}, {in_stderr:?}: {self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
        self
    }

    /// The cells of the table's rows.
    pub fn rows(&self) -> Vec<Vec<&str>> {
        self.stdout
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.split_whitespace().collect())
            .collect()
    }
}

/// The document of a benchmark that must have checked its results, and found them right.
#[track_caller]
pub fn checked_json(command: &mut Command) -> Value {
    let document: Value = serde_json::from_str(&Ended::run(command.arg("--json")).expect(0, "").stdout).unwrap();
    assert_eq!(document["wrong"], 0, "{document}");
    document
}

pub fn results(document: &Value) -> &[Value] {
    document["results"].as_array().unwrap()
}

/// Starts `command`, and gives its output as it comes.
pub fn start(command: &mut Command) -> (Child, Lines<BufReader<ChildStdout>>) {
    let mut child = command.spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (child, lines)
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// The child of `launcher` that is `rank`.
pub fn rank_of(launcher: &Child, rank: usize) -> Pid {
    let wanted = format!("RANK={rank}");
    let is_wanted = |process: &fs::DirEntry| {
        let read = |file| fs::read_to_string(process.path().join(file)).unwrap_or_default();
        read("status").contains(&format!("\nPPid:\t{}\n", launcher.id()))
            && read("environ").split('\0').any(|it| it == wanted)
    };
    let process = fs::read_dir("/proc").unwrap().flatten().find(is_wanted).expect("the rank is running");
    Pid::from_raw(process.file_name().to_str().unwrap().parse().unwrap()).unwrap()
}
