//! The settings and the log, as a job's owner sees them.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Printed, Program, succeed};

const VERSION: &str = concat!("NCCL version 2.32.7+oxccl-", env!("CARGO_PKG_VERSION"));
const SET_UP: &str = "NCCL INFO rank 0 of 2 is on";
const ERROR: &str = "NCCL WARN ncclGetVersion: version is null";

/// `settings.c`, in a home of its own.
struct Job {
    program: Program,
    home: TempDir,
}

impl Job {
    fn new() -> Self {
        Self { program: Program::build("settings.c"), home: TempDir::new().unwrap() }
    }

    fn command(&self, scenario: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = self.program.command();
        command.arg(scenario).current_dir(&self.home).env("HOME", self.home.path()).envs(variables.iter().copied());
        command
    }

    #[track_caller]
    fn run(&self, scenario: &str, variables: &[(&str, &str)]) -> Printed {
        succeed(&mut self.command(scenario, variables))
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.home.path().join(name)).unwrap()
    }
}

#[track_caller]
fn assert_counts(text: &str, expected: &[(&str, usize)]) {
    for &(words, count) in expected {
        assert_eq!(text.matches(words).count(), count, "{words:?} in:\n{text}");
    }
}

#[test]
fn the_parameter_calls() {
    let job = Job::new();
    for scenario in ["types", "keys", "refusals", "rereading"] {
        job.run(scenario, &[]);
    }
}

#[test]
fn the_dump_gives_values_and_sources() {
    let job = Job::new();
    job.write(".nccl.conf", "\u{feff}# Saved on Windows\r\nexport NCCL_CTA_POLICY = \"zero\"\r\nOXCCL_DEVICE=hip\r\n");
    let from_file = format!("NCCL_CTA_POLICY=ZERO ({}/.nccl.conf:2)\n", job.home.path().display());
    let expected = [(&*from_file, 1), ("OXCCL_DEVICE=cpu (environment)\n", 1), ("OXCCL_WARN_AFTER=60 (default)\n", 1)];
    assert_counts(&job.run("dump", &[]).stdout, &expected);

    // It is a warning, and an error that `NCCL_DEBUG` asks for.
    let printed = job.run("dump", &[("OXCCL_TIMEOUT", "soon"), ("NCCL_DEBUG", "WARN")]);
    assert_counts(&printed.stderr, &[("OXCCL_TIMEOUT=soon is not valid", 1)]);
}

#[test]
fn each_level_adds_to_the_last() {
    let job = Job::new();
    let at = |level| {
        let printed = job.run("job", &[("NCCL_DEBUG", level)]);
        (printed.stdout, printed.stderr)
    };
    assert_eq!(at(""), (String::new(), String::new()));
    assert_eq!(at("version"), (format!("{VERSION}\n"), String::new()));
    let (stdout, stderr) = at("WARN");
    assert_eq!(stdout, format!("{VERSION}\n"));
    assert_counts(&stderr, &[(ERROR, 1), ("\n", 1)]);
    let (stdout, stderr) = at("INFO");
    assert_counts(&stdout, &[(VERSION, 1), (SET_UP, 2), ("OXCCL_DEVICE set by environment to cpu", 1)]);
    assert_counts(&stderr, &[(ERROR, 1), ("\n", 1)]);
}

#[test]
fn a_bad_level_is_printed_though_no_level_asks() {
    let output = Job::new().command("job", &[("NCCL_DEBUG", "loud")]).output().unwrap();
    assert_counts(&String::from_utf8_lossy(&output.stderr), &[("NCCL WARN NCCL_DEBUG=loud is not valid", 1)]);
}

#[test]
fn subsystems_choose_the_details() {
    let job = Job::new();
    for (subsystems, set_ups, settings) in [("env", 0, 1), ("^ENV", 2, 0), ("NET,GRAPH", 0, 0), ("ALL", 2, 1)] {
        let stdout = job.run("job", &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", subsystems)]).stdout;
        assert_counts(&stdout, &[(VERSION, 1), (SET_UP, set_ups), ("NCCL_DEBUG set by", settings)]);
    }
}

#[test]
fn lines_have_nccls_shape_and_times() {
    let job = Job::new();
    // Digits become 9, and a run of them in the process and thread becomes one.
    let shape = |line: &str| {
        let (time, rest) = line.split_once("oxccl ").unwrap();
        let mut rest: Vec<_> = rest.split_once(':').unwrap().1.replace(char::is_numeric, "9").chars().collect();
        rest.dedup_by(|a, b| (*a, *b) == ('9', '9'));
        time.replace(char::is_numeric, "9") + &String::from_iter(rest)
    };
    let printed = job.run("job", &[("NCCL_DEBUG", "INFO")]);
    assert!(printed.stdout.lines().all(|line| shape(line).starts_with("9:9 [9] NCCL INFO ")), "{}", printed.stdout);
    assert_eq!(shape(&printed.stderr), format!("[9999-99-99 99:99:99] 9:9 [9] {ERROR}\n"));

    let times = [("NCCL_DEBUG_TIMESTAMP_LEVELS", "^warn"), ("NCCL_DEBUG_TIMESTAMP_FORMAT", "%S.%3f_")];
    let printed = job.run("job", &[("NCCL_DEBUG", "INFO"), times[0], times[1]]);
    assert!(shape(&printed.stdout).starts_with("99.999 9:9 [9] NCCL INFO "), "{}", printed.stdout);
    assert!(printed.stderr.starts_with("oxccl "), "{}", printed.stderr);
    let printed = job.run("job", &[("NCCL_DEBUG", "WARN"), ("NCCL_DEBUG_TIMESTAMP_FORMAT", "")]);
    assert!(printed.stderr.starts_with("oxccl "), "{}", printed.stderr);
}

#[test]
fn lines_name_the_gpu() {
    let (job, simulator) = (Job::new(), oxccl_sim::library());
    let mut command =
        job.command("set_up", &[("NCCL_DEBUG", "INFO"), ("OXCCL_DEVICE", "cuda"), ("OXCCL_SIM_GPUS", "2")]);
    command.env("OXCCL_CUDA_LIBRARY", &simulator).env("OXCCL_NVRTC_LIBRARY", &simulator);
    let printed = succeed(command.env("OXCCL_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels")));
    assert_counts(&printed.stdout, &[("[0] NCCL INFO rank 0 of 2", 1), ("[1] NCCL INFO rank 1 of 2", 1)]);
}

#[test]
fn variables_with_no_effect_are_named_once() {
    let job = Job::new();
    job.write(".nccl.conf", "NCCL_MNNVL_ENABLE=0\n");
    let variables = [("RCCL_MSCCL_ENABLE", "0"), ("NCCL_TUNER_PLUGIN", "x"), ("NCCL_NTHREADS", "64")];
    let expected = [
        (VERSION, 1),
        (SET_UP, 4),
        ("RCCL_MSCCL_ENABLE (environment) has no effect", 1),
        ("NCCL_NTHREADS (environment) has no effect", 1),
        ("NCCL_NVLS_ENABLE (environment) has no effect", 1),
        ("NCCL_TUNER_PLUGIN (environment) is ignored", 1),
        ("/.nccl.conf:1) has no effect", 1),
        ("has no effect", 4),
    ];
    assert_counts(&job.run("set_after_loading", &variables).stdout, &expected);
}

#[test]
fn a_file_is_emptied_once_and_takes_the_whole_log() {
    let job = Job::new();
    job.write("log", "an earlier run\n");
    let printed = job.run("set_after_loading", &[("NCCL_DEBUG_FILE", "log")]);
    assert_eq!(printed.stdout + &printed.stderr, "");
    assert_counts(&job.read("log"), &[("an earlier run", 0), (VERSION, 1), (SET_UP, 4), (ERROR, 1)]);

    let printed = job.run("job", &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "missing/log")]);
    assert_counts(&printed.stderr, &[("cannot write to missing/log, which NCCL_DEBUG_FILE names", 1)]);
    assert_counts(&printed.stdout, &[(SET_UP, 2)]);
}

#[test]
fn each_process_has_its_own_file() {
    let job = Job::new();
    job.run("forked", &[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "%h:%p")]);
    let names: Vec<_> = fs::read_dir(&job.home).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(names.len(), 2);
    for name in names.iter().map(|name| name.to_str().unwrap()) {
        let log = job.read(name);
        assert_counts(&log, &[(SET_UP, 2), (&format!("oxccl {name}:"), log.lines().count())]);
    }
}

#[test]
fn a_warning_reaches_standard_error_once_wherever_the_log_goes() {
    let (job, warning) = (Job::new(), "goes on waiting");
    for (level, file) in [("", ""), ("INFO", ""), ("INFO", "/dev/stderr"), ("INFO", "/dev/stdout"), ("WARN", "log")] {
        let printed = job.run("late_rank", &[("NCCL_DEBUG", level), ("NCCL_DEBUG_FILE", file)]);
        assert_counts(&printed.stderr, &[(warning, 1)]);
        assert_counts(&printed.stdout, &[(warning, 0)]);
    }
    assert_counts(&job.read("log"), &[(warning, 1)]);
}
