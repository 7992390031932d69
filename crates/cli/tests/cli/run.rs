//! `oxccl run`. A rank that outlived its launcher would hold the pipes, and so hang its test.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use oxccl::UniqueId;
use rustix::process::Signal;

use crate::support::{Ended, oxccl, signal, start};

fn shell(ranks: usize, script: &str) -> Command {
    let mut command = oxccl(&format!("run -n {ranks} -- sh -c"));
    command.arg(script);
    command
}

#[test]
fn every_rank_learns_its_place() {
    let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT $OXCCL_ID";
    let ended = Ended::run(&mut shell(3, script)).expect(0, "");
    let mut ranks = ended.rows();
    ranks.sort();
    assert_eq!(ranks.len(), 3);
    for (rank, words) in ["0", "1", "2"].into_iter().zip(&ranks) {
        assert_eq!(words[..], [rank, rank, "3", "3", "127.0.0.1", ranks[0][5], ranks[0][6]]);
    }
    assert_ne!(ranks[0][5].parse::<u16>().unwrap(), 0);
    ranks[0][6].parse::<UniqueId>().unwrap();
}

#[test]
fn rank_0_alone_reads_the_input() {
    let mut launcher = shell(2, "echo $RANK:$(cat)").stdin(Stdio::piped()).spawn().unwrap();
    launcher.stdin.take().unwrap().write_all(b"hello").unwrap();
    let stdout = Ended::wait(launcher).expect(0, "").stdout;
    assert!(stdout.contains("0:hello\n") && stdout.contains("1:\n"), "{stdout}");
}

#[test]
fn flags_after_the_program_are_its_own() {
    assert_eq!(Ended::run(&mut oxccl("run -n 1 printf %s -n 2 --help")).expect(0, "").stdout, "-n2--help");
}

#[test]
fn the_first_failure_is_named_and_the_rest_are_ended() {
    let script = "case $RANK in
        0) trap '' TERM; sleep 600;;
        1) exit 7;;
        2) trap 'echo told to end >&2; exit 9' TERM; sleep 600 & wait;;
    esac";
    let ended = Ended::run(&mut shell(3, script)).expect(7, "rank 1 failed (exit status: 7)");
    ended.expect(7, "told to end").expect(7, "killing rank 0\n");
}

#[test]
fn a_signal_that_ends_a_rank_gives_the_shells_code() {
    Ended::run(&mut shell(2, "[ $RANK = 0 ] || kill -KILL $$")).expect(128 + 9, "rank 1 failed (signal: 9");
}

#[test]
fn signals_are_passed_on() {
    for (sent, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
        // A test runner may itself have been started with these ignored.
        let mut command = Command::new("env");
        command.args(["--default-signal", env!("CARGO_BIN_EXE_oxccl"), "run", "-n", "2", "sh", "-c"]);
        command.arg(format!("trap 'echo caught; exit 3' {name}; echo ready; sleep 600 & wait"));
        let (launcher, mut lines) = start(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
        assert_eq!(lines.by_ref().take(2).count(), 2);
        signal(&launcher, sent);
        assert_eq!(lines.map(Result::unwrap).collect::<Vec<_>>(), ["caught"; 2], "{name}");
        Ended::wait(launcher).expect(3, "failed");
    }
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    // Rank 0 has a child, and rank 1 leaves the process group.
    let script =
        "if [ $RANK = 0 ]; then sleep 600 & echo ready; wait; else exec setsid sh -c 'echo ready; exec sleep 600'; fi";
    let (launcher, mut lines) = start(&mut shell(2, script));
    assert_eq!(lines.by_ref().take(2).count(), 2);
    signal(&launcher, Signal::KILL);
    assert_eq!(Ended::wait(launcher).code, None);
}

#[test]
fn what_cannot_be_started_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("train");
    Ended::run(oxccl("run -n 2 --").arg(&program)).expect(127, "train: No such file");
    File::create(&program).unwrap();
    Ended::run(oxccl("run -n 2 --").arg(&program)).expect(126, "train: Permission denied");
    Ended::run(&mut oxccl("run -n 2")).expect(2, "<PROGRAM>");
    Ended::run(&mut oxccl("run -n 0 true")).expect(2, "--ranks");
}
