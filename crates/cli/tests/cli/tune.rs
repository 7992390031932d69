//! `oxccl tune`, and what jobs and `oxccl plan` make of a table.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use oxccl_core::tuning::{Assignments, Key};
use serde_json::Value;

use crate::support::{COLLECTIVES, Ended, checked_json, oxccl, simulated};

fn at_home(home: &Path, words: &str) -> Command {
    let mut command = oxccl(words);
    command.env("HOME", home).env_remove("OXCCL_TUNING_FILE").env_remove("OXCCL_TUNING");
    command
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&Ended::run(command.arg("--json")).expect(0, "").stdout).unwrap()
}

#[test]
fn later_jobs_load_what_was_measured_and_the_rest_of_the_table_stays() {
    let home = tempfile::tempdir().unwrap();
    let (home, others) = (home.path(), "# mine\nversion = 1\n[gpu shared sm_90] # by hand\nblocks = 7\n");
    let (link, file) = (home.join(".oxccl-tuning.conf"), home.join("kept elsewhere"));
    fs::write(&file, others).and_then(|()| symlink(&file, &link)).unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    for _ in 0..2 {
        Ended::run(&mut at_home(home, "tune -n 2 --keys one_shot_bytes --rounds 1 --iters 1")).expect(0, "");
    }
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.starts_with(others) && text.matches("[cpu ").count() == 1 && link.is_symlink(), "{text}");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(home).unwrap().count(), 2);

    // No candidate has this value, so a job can only have it from the table.
    let (measured, _) = text.rsplit_once("one_shot_bytes = ").unwrap();
    fs::write(&file, format!("{measured}one_shot_bytes = 20K")).unwrap();
    let plan = json(&mut at_home(home, "plan all_reduce -n 2 -s 1M"));
    assert_eq!(plan["values"]["one_shot_bytes"], serde_json::json!({"value": 20480, "from": "the table"}));
    let mut job = at_home(home, "bench all_reduce -n 2 -e 8");
    let log =
        Ended::run(job.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", "TUNING")).expect(0, "one_shot_bytes=20K");
    assert!(log.stderr.contains(&format!("is tuned for [{}]", plan["tuned_for"].as_str().unwrap())), "{log:?}");
}

#[test]
fn a_gpus_section_says_how_it_was_shared() {
    let home = tempfile::tempdir().unwrap();
    let (words, file) = ("tune -n 2 --keys packet_threads --rounds 1 --iters 1", home.path().join("new"));
    Ended::run(simulated(at_home(home.path(), words)).env("OXCCL_TUNING_FILE", &file)).expect(0, "");
    let text = fs::read_to_string(file).unwrap();
    assert!(text.starts_with("version = 1\n\n[gpu shared sm_") && text.contains("\npacket_threads = "), "{text}");
}

#[test]
fn nothing_is_measured_for_a_table_that_cannot_be_written() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("later"), "version = 2").unwrap();
    for (words, code, why) in [
        ("-n 1", 2, "--ranks"),
        ("-n 2 --keys step", 2, "no key is called"),
        ("-n 2 --keys blocks", 1, "blocks has no effect on [cpu"),
        ("-n 2 -o later", 1, "its version is \"2\""),
        ("-n 2 -o absent/table", 1, "cannot write absent/table"),
        ("-n 2 -o .", 1, "not a plain file"),
    ] {
        let ended = Ended::run(at_home(home.path(), &format!("tune {words}")).current_dir(&home)).expect(code, why);
        assert_eq!(ended.stdout, "");
    }
    assert_eq!(fs::read_dir(&home).unwrap().count(), 1);
}

#[test]
fn the_plan_follows_the_values() {
    let home = tempfile::tempdir().unwrap();
    for (on, overrides, plain, on_windows, link_bytes) in [
        ("cpu,intel", "", "two-shot", "direct", 96 << 10),
        ("cpu,intel", "one_shot_bytes=192K,staged_bytes=64K", "one-shot", "one-shot", 192 << 10),
        ("gpu,sm_90", "", "packets", "packets", 384 << 10),
        ("gpu,sm_90", "packet_traffic=191K", "staged", "direct", 96 << 10),
    ] {
        let mut command = at_home(home.path(), &format!("plan all_reduce -n 4 -s 64K --on {on}"));
        let plan = json(command.env("OXCCL_TUNING", overrides));
        assert_eq!([&plan["plain"]["algorithm"], &plan["on_windows"]["algorithm"]], [plain, on_windows]);
        assert_eq!(plan["plain"]["link_bytes"], link_bytes);
    }
    Ended::run(&mut oxccl("plan barrier -n 2 --on cluster")).expect(1, "--on cluster is not where");
}

#[test]
fn hosts_with_different_tables_fail_to_set_up() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("0"), "version = 1\n[cpu arm]\nstep_bytes = 1M").unwrap();
    let script = r#"NCCL_HOSTID=$RANK OXCCL_TUNING_FILE=$HOME/$RANK exec "$0" bench barrier"#;
    let job = |second: &str| {
        fs::write(home.path().join("1"), second).unwrap();
        let mut command = at_home(home.path(), "run -n 2 sh -c");
        Ended::run(command.args([script, env!("CARGO_BIN_EXE_oxccl")]))
    };
    job("# The same.\nversion=1\n[CPU arm]\nstep_bytes=1024K\n").expect(0, "");
    job("version = 1").expect(1, "ranks hold different tuning tables: rank 0 has ");
}

/// Odd values too, which the back ends must round. `far_nanoseconds` is then 1, so every peer is far.
#[test]
fn results_are_right_at_both_limits_of_every_key() {
    let limits: [fn(Key) -> usize; 2] = [|key| key.limits().start() + 1, |key| key.limits().end() - 1];
    for (limit, ranks) in limits.into_iter().zip([2, 3]) {
        let overrides = Assignments(Key::ALL.iter().map(|&key| (key, limit(key))).collect()).to_string();
        let bench = |words: &str| {
            let mut command = oxccl(&format!("bench {words} -n {ranks} --threads --iters 1 -w 0"));
            command.env("OXCCL_TUNING", &overrides);
            command
        };
        for words in COLLECTIVES.iter().chain(&["all_reduce -R 2", "all_gather -R 2"]) {
            checked_json(&mut bench(&format!("{words} -b 1000 -e 700K -f 26")));
        }
        checked_json(&mut simulated(bench("all_reduce -b 1000 -e 700K -f 26")));
    }
}
