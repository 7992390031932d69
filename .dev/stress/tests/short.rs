//! Short versions of the runs in `docs/reliability.md`, and proof that their judge can fail.

use std::io::Write;
use std::process::Command;
use std::{env, io, thread};

/// Returns whether it passed, and all that it printed.
fn stress(arguments: &str) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_oxccl-stress")).args(arguments.split(' ')).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    for line in printed.lines().filter(|line| line.starts_with("Skipped")) {
        assert!(env::var_os("NETWORKS_REQUIRED").is_none() || line.contains("only root"), "{line}");
        let _ = writeln!(io::stderr(), "{arguments}: {line}");
    }
    (output.status.success(), printed)
}

/// The runs mostly wait, so they go side by side.
fn all_pass(runs: &[&str]) {
    thread::scope(|scope| {
        for arguments in runs {
            scope.spawn(move || {
                let (has_passed, printed) = stress(arguments);
                assert!(has_passed, "{arguments}:\n{printed}");
            });
        }
    });
}

#[test]
fn faults_end_in_errors_that_name_them() {
    all_pass(&[
        "chaos --trials 42 --jobs 14 --hang 120 --platforms host,hosts,switch",
        "chaos --trials 4 --jobs 4 --hang 300 --platforms sim,sim-hosts",
    ]);
}

#[test]
fn what_ranks_hold_stays_flat() {
    all_pass(&[
        "soak --calls 12000 --forks --unprivileged",
        "soak --calls 3000 --platform hosts --forks --unprivileged",
    ]);
}

#[test]
fn low_limits_are_errors_on_every_rank() {
    all_pass(&[
        "limits --resources descriptors --stride 4 --jobs 6",
        "limits --resources threads --jobs 4",
        "limits --resources address-space,file-size --stride 90 --jobs 4",
    ]);
}

#[test]
fn the_judge_notices_every_flaw() {
    let chaos = |fault, flaw| {
        // On a busy machine a short limit would end a trial before its flaw shows. Two show only at the limit.
        let limit = if matches!(flaw, "hang" | "process") { 4 } else { 120 };
        format!("chaos --trials 1 --platforms host --faults {fault} --hang {limit} --flaw {flaw}")
    };
    let runs = [
        (chaos("pause", "wrong-result"), "a wrong success"),
        (chaos("pause", "hang"), "a hang"),
        (chaos("pause", "crash"), "a crash"),
        (chaos("kill", "no-error"), "no error"),
        (chaos("kill", "wrong-name"), "the error does not name the fault"),
        (chaos("pause", "descriptor"), "left behind: descriptor of /dev/null"),
        (chaos("pause", "thread"), "left behind: thread"),
        (chaos("pause", "mapping"), "left behind: mapping of /memfd:oxccl"),
        (chaos("pause", "file"), "left behind: file"),
        (chaos("pause", "process"), "left behind: process"),
        ("soak --calls 1000 --ranks 2 --flaw memory".into(), "growth: heap in use"),
    ];
    thread::scope(|scope| {
        for (arguments, breach) in &runs {
            scope.spawn(move || {
                let (has_passed, printed) = stress(arguments);
                assert!(!has_passed && printed.contains(breach), "{arguments}:\n{printed}");
                if arguments.ends_with("wrong-result") {
                    let replay = printed.split(" replay '").nth(1).and_then(|rest| rest.split('\'').next()).unwrap();
                    assert!(stress(&format!("replay {replay}")).1.contains(breach));
                }
            });
        }
    });
}
