//! `oxccl bench` on the CPU.

use std::fs::File;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::support::{COLLECTIVES, Ended, checked_json, oxccl, rank_of, results, start};

/// Far more rows than a pipe holds, so that it cannot end while its reader holds back.
const ENDLESS: &str = "bench all_reduce -n 3 -b 4 -e 64K -i 4 --iters 1";

fn column(words: &str, index: usize) -> Vec<String> {
    Ended::run(&mut oxccl(words)).expect(0, "").rows().iter().map(|row| row[index].to_owned()).collect()
}

#[test]
fn the_log_stays_out_of_the_results() {
    let ended = Ended::run(oxccl("bench all_reduce -n 2 -b 8 -e 8 --iters 1 --json").env("NCCL_DEBUG", "INFO"));
    serde_json::from_str::<serde_json::Value>(&ended.expect(0, "NCCL INFO rank 1 of 2").stdout).unwrap();
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let ended = Ended::run(&mut oxccl("bench all_reduce -n 4 -b 8 -e 1M -f 8 --iters 3")).expect(0, "");
    let header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
    assert!(ended.stdout.lines().any(|line| line.split_whitespace().eq(header.split(' '))), "{ended:?}");
    assert!(ended.stdout.contains("\n# Out of bounds values : 0 OK\n# Avg bus bandwidth    : "), "{ended:?}");
    let rows = ended.rows();
    assert_eq!(rows.len(), 6);
    assert_eq!(rows[5][..5], ["262144", "65536", "float", "sum", "-1"]);
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "0" && row[12] == "0"), "{ended:?}");
    assert_eq!(ended.stderr, "", "progress is for terminals");
}

#[test]
fn every_collective_type_operator_and_root_is_right() {
    for (collective, cases) in COLLECTIVES.into_iter().zip([72, 72, 12, 36, 216, 12, 36, 36, 72, 12, 12]) {
        for (flag, kind) in [("", "processes"), ("--threads", "threads")] {
            let flags = "-n 3 -b 1000 -e 100K -f 100 -d all -o all -r all --iters 2";
            let document = checked_json(&mut oxccl(&format!("bench {collective} {flags} {flag}")));
            assert_eq!((results(&document).len(), &document["ranks_are"]), (2 * cases, &json!(kind)));
        }
    }
}

#[test]
fn every_collective_is_right_on_windows_in_groups_and_alone() {
    for collective in COLLECTIVES {
        for (flags, register) in [("-n 3 -R 2 -r 1", 2), ("-n 2 -R 1 -x 2 -m 3", 1), ("-n 1 -R 2 -o mulsum", 2)] {
            let document = checked_json(&mut oxccl(&format!("bench {collective} {flags} -b 3K -e 3M -f 32 --iters 2")));
            assert_eq!((results(&document).len(), &document["local_register"]), (3, &json!(register)));
        }
    }
}

#[test]
fn every_collective_is_right_across_pretended_hosts() {
    for collective in COLLECTIVES {
        let types = if collective == "all_reduce" { "-d all -o all" } else { "-d bf16" };
        let words = format!("bench {collective} -n 5 --hosts 3 -r 1 -b 1000 -e 100K -f 100 {types} --iters 2");
        let document = checked_json(&mut oxccl(&words));
        assert_eq!((&document["ranks"], &document["hosts"]), (&json!(5), &json!(3)));
    }
    let ended = Ended::run(&mut oxccl("bench all_reduce -n 66 --hosts 2 -e 8 --iters 1")).expect(0, "");
    assert!(ended.stdout.contains("66 ranks as processes on the CPU, across 2 hosts\n"), "{ended:?}");
}

#[test]
fn in_any_order_only_exact_results_are_checked() {
    for (flags, wrong) in [("--hosts 3", "N/A"), ("--hosts 3 -o max", "0"), ("--hosts 3 -d int32", "0"), ("", "0")] {
        let mut command = oxccl(&format!("bench all_reduce -n 3 -b 64K -e 64K --iters 1 {flags}"));
        let ended = Ended::run(command.env("OXCCL_ORDER", "any").env("NCCL_ALGO", "Ring")).expect(0, "");
        assert_eq!(ended.rows()[0][8], wrong, "{flags}");
    }
}

#[test]
fn without_a_number_of_ranks_it_is_one_rank_of_a_job() {
    let job = |flags: &str| {
        let mut command = oxccl("run -n 3 -- sh -c");
        command.arg(format!(r#"NCCL_HOSTID=$((RANK % 2)) exec "$0" bench reduce -d half -o avg {flags} "$@""#));
        command.arg(env!("CARGO_BIN_EXE_oxccl"));
        command
    };
    let document = checked_json(&mut job("-b 4K -e 4K -r all"));
    assert_eq!((&document["ranks"], &document["hosts"], results(&document).len()), (&json!(3), &json!(2), 3));
    Ended::run(&mut job("-r 3")).expect(1, "--root 3 is out of range for 3 ranks");
    Ended::run(&mut job("-e 1000T")).expect(1, "of memory is available");
}

#[test]
fn sizes_and_bandwidths_follow_nccl_tests() {
    let (reduced, whole, parts) = ((1000, 250, 1.5), (1000, 250, 1.0), (960, 60, 0.75));
    let expected = [reduced, parts, parts, whole, whole, parts, parts, parts, reduced, parts, whole];
    for (collective, (size, count, factor)) in COLLECTIVES.into_iter().zip(expected) {
        let document = checked_json(&mut oxccl(&format!("bench {collective} -n 4 -b 1003 -e 1003 --iters 2 -a 3")));
        assert_eq!((&document["format_version"], &document["average"]), (&json!(1), &json!("max")));
        let row = &results(&document)[0];
        assert_eq!((&row["size"], &row["count"]), (&json!(size), &json!(count)), "{collective}");
        let [time, algbw, busbw] =
            ["time_us", "algbw_gbps", "busbw_gbps"].map(|it| row["in_place"][it].as_f64().unwrap());
        assert!((algbw * time * 1e3 / f64::from(size) - 1.0).abs() < 1e-9 && (busbw / algbw - factor).abs() < 1e-9);
    }
}

#[test]
fn flags_are_read_in_either_spelling() {
    assert_eq!(
        column("bench all_reduce_perf -n 1 --minbytes 1k --maxbytes 2.5K --stepbytes 768", 0),
        ["1024", "1792", "2560"]
    );
    assert_eq!(column("bench AllReduce -n 2 -b 0 -e 4 -d u8 -w 0", 0), ["0", "1", "2", "4"]);
    assert_eq!(column("bench all-gather -n 2 -b 64 -e 64 --datatype bf16", 2), ["bfloat16"]);
    assert_eq!(column("bench reduce -n 2 -e 8 --root 1 --op avg --warmup_iters 3 --check 0", 8), ["N/A"]);
    assert_eq!(column("bench reduce -n 2 -e 8 -o MulSum", 3), ["mulsum"]);
    assert_eq!(column("bench alltoallv_perf -n 2 -b 64 -e 64", 1), ["8"]);
    assert_eq!(column("bench barrier -n 3 -d all", 2), ["none"]);
}

#[test]
fn groups_and_batches_time_the_calls_that_were_asked_for() {
    let document =
        checked_json(&mut oxccl("bench all_reduce -n 2 -b 64 -e 1M -f 128 -d half -o prod --iters 6 -m 3 -c 9"));
    assert!(results(&document).iter().all(|row| row["in_place"]["calls"] == 18), "{document}");
}

#[test]
fn bad_flags_are_refused_by_name() {
    for (flags, code, message) in [
        ("hypercube -n 2", 2, "expected one of all_reduce"),
        ("reduce", 1, "without --ranks"),
        ("reduce -n 1025", 2, "--ranks"),
        ("reduce -n 65", 1, "--ranks 65 needs --hosts 2"),
        ("reduce -n 129 --hosts 2", 1, "--ranks 129 needs --hosts 3"),
        ("reduce -n 2 --hosts 3", 1, "--hosts 3 is more than --ranks 2"),
        ("reduce -n 2 --hosts 0", 2, "--hosts"),
        ("reduce -n 2 --hosts 2 --threads", 2, "--hosts"),
        ("reduce --hosts 2", 2, "--ranks"),
        ("reduce --threads", 2, "--ranks"),
        ("reduce -n 2 -b 4X", 2, "--minbytes"),
        ("reduce -n 2 -e 99999999999T", 2, "more than any memory"),
        ("reduce -n 2 -d quad", 2, "--datatype"),
        ("reduce -n 2 -o xor", 2, "--op"),
        ("reduce -n 2 -R 3", 2, "--local_register"),
        ("reduce -n 2 -x 3", 2, "--cta_policy"),
        ("reduce -n 2 --iters 0", 2, "--iters"),
        ("reduce -n 2 --device tpu", 2, "--device"),
        ("reduce -n 2 -b 2M -e 1M", 1, "--minbytes 2097152 is above --maxbytes 1048576"),
        ("reduce -n 2 -i 0", 1, "--stepbytes"),
        ("reduce -n 2 -i 1", 1, "more than 100000 sizes"),
        ("reduce -n 2 -r 2", 1, "--root 2 is out of range"),
        ("reduce -n 2 -G 1", 1, "--cudagraph needs a GPU"),
        ("reduce -n 2 -e 1000T", 1, "of memory is available"),
        ("reduce -n 2 -e 1000T -m 4000000000", 1, "of memory is available"),
    ] {
        assert_eq!(Ended::run(&mut oxccl(&format!("bench {flags}"))).expect(code, message).stdout, "");
    }
    Ended::run(oxccl("bench barrier -n 2").env("OXCCL_DEVICE", "tpu")).expect(1, "OXCCL_DEVICE=tpu");
}

#[test]
fn a_lost_rank_fails_the_run() {
    let (launcher, mut lines) = start(&mut oxccl(ENDLESS));
    lines.next().unwrap().unwrap();
    kill_process(rank_of(&launcher, 1), Signal::KILL).unwrap();
    assert!(lines.all(|line| !line.unwrap().contains("OK")));
    Ended::wait(launcher).expect(128 + 9, "rank 1 failed");
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    for flag in ["--processes", "--threads"] {
        let (launcher, mut lines) = start(oxccl(ENDLESS).arg(flag));
        lines.next().unwrap().unwrap();
        drop(lines);
        assert_eq!(Ended::wait(launcher).expect(0, "").stderr, "");
        Ended::run(oxccl(ENDLESS).arg(flag).stdout(File::create("/dev/full").unwrap())).expect(1, "cannot write");
    }
}

#[test]
fn rmsnorm_is_right_both_ways_and_the_fused_way_no_less_exact() {
    for flags in ["-n 2", "-n 3 -R 2", "-n 2 --hosts 2", "-n 1"] {
        let words = format!("bench rmsnorm {flags} --hidden 512,1001 --tokens 1,40 -d all --iters 2");
        let document = checked_json(&mut oxccl(&words));
        assert_eq!(results(&document).len(), 12);
        for row in results(&document) {
            let [fused, unfused] = ["fused_error", "unfused_error"].map(|name| row[name].as_f64().unwrap());
            assert!(0.0 < fused && fused <= unfused && unfused < 0.004, "{row}");
        }
    }
    assert_eq!(column("bench rmsnorm -n 2 --tokens 3 --iters 1", 0), ["4096", "8192"]);
    for (words, text) in [
        ("rmsnorm -e 1M", "--hidden and --tokens"),
        ("rmsnorm -d int8", "f32, f16 and bf16"),
        ("rmsnorm -o max", "no --op but sum"),
        ("rmsnorm --hidden 16777215 --tokens 4294967295", "of memory is available"),
        ("all_reduce --tokens 1", "only rmsnorm"),
    ] {
        Ended::run(&mut oxccl(&format!("bench {words} -n 2"))).expect(1, text);
    }
}
