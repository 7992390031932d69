//! `oxccl status` and `oxccl trace`, on real jobs and on files.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use oxccl::{Communicator, Config, Group, ReduceOp};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Ended, oxccl, simulated};

const LATE: usize = 2;
const STEPS: usize = 12;
const COUNT: usize = 1024;
const FIXTURE: &str = "tests/cli/fixtures/dump-v1.json";

/// One rank is late for every step, and never comes to the barrier after them.
#[test]
#[ignore = "the other tests run it as their ranks"]
fn be_a_rank() {
    let Ok(comm) = Communicator::from_env(&Config::new()) else { return };
    let (rank, size, pause) = (comm.rank(), comm.size(), env::var("PAUSE_MS").unwrap().parse().unwrap());
    let (sent, mut received, group) = ([0u8; 32 << 10], [0u8; 32 << 10], Group::new());
    group.with(&comm).send(&sent, (rank + 1) % size).unwrap();
    group.with(&comm).recv(&mut received, (rank + size - 1) % size).unwrap();
    group.run().unwrap();
    for _ in 0..STEPS {
        thread::sleep(Duration::from_millis(if rank == LATE { pause } else { 0 }));
        comm.all_reduce_in_place(&mut [1f32; COUNT], ReduceOp::Sum).unwrap();
    }
    thread::sleep(Duration::from_secs(if rank == LATE { 600 } else { 0 }));
    comm.barrier().expect_err("a rank never comes");
}

struct Job(Child);

impl Job {
    /// Also its status, once all wait for the late rank. A busy machine makes others late too, and needs longer pauses.
    #[track_caller]
    fn start(launcher: &mut Command, ranks_per_host: usize) -> (Self, Value) {
        // The shell hides a rank's death, so that the launcher gives the others time for their dumps.
        let script =
            format!("NCCL_HOSTID=host$((RANK / {ranks_per_host})) \"$0\" --ignored --exact status::be_a_rank; :");
        launcher.args(["sh", "-c", &script]).arg(env::current_exe().unwrap()).env("OXCCL_TIMEOUT", "600");
        for pause in ["40", "400", "4000"] {
            let job =
                Self(launcher.env("PAUSE_MS", pause).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
            let document = job.at_the_barrier();
            if document["communicators"][0]["late"]["ranks"][0]["rank"] == LATE {
                return (job, document);
            }
        }
        panic!("the late rank is not found");
    }

    fn command(&self, words: &str) -> Command {
        oxccl(&format!("{words} --pid {}", self.0.id()))
    }

    /// The document, once its one communicator is as `wanted`.
    #[track_caller]
    fn status_when(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let ended = Ended::run(&mut self.command("status --json"));
            let document = serde_json::from_str::<Value>(&ended.stdout).unwrap_or_default();
            if wanted(&document["communicators"][0]) {
                assert_eq!(list(&document["communicators"]).len(), 1);
                return document;
            }
            assert!(start.elapsed() < Duration::from_secs(400), "{}\n{}", ended.stderr, document["communicators"]);
            thread::sleep(Duration::from_millis(100));
        }
    }

    /// Once all others wait in the barrier, and only because of the late rank.
    #[track_caller]
    fn at_the_barrier(&self) -> Value {
        self.status_when(|communicator| {
            let waits =
                |row: &&Value| row["state"] == "waiting" && row["call"].as_str().unwrap().starts_with("barrier");
            let (rows, chains) = (list(&communicator["ranks"]), list(&communicator["chains"]));
            let has_root = chains.len() == 1 && list(&chains[0]).last().unwrap()["rank"] == LATE;
            has_root && rows.iter().filter(waits).count() + 1 == communicator["size"] && rows[LATE]["in_call"] == false
        })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// It asks again for a while, since a GPU's wait is not seen while its kernel gets no time.
#[track_caller]
fn says(command: &mut Command, phrases: &[&str]) {
    let start = Instant::now();
    loop {
        let text = Ended::run(command).expect(0, "").stdout;
        let words = Vec::from_iter(text.split_whitespace()).join(" ");
        let Some(phrase) = phrases.iter().find(|phrase| !words.contains(**phrase)) else { return };
        assert!(start.elapsed() < Duration::from_secs(60), "no {phrase:?} in\n{text}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// Each track's name, and its events' names.
#[track_caller]
fn tracks(command: &mut Command) -> Vec<(String, Vec<String>)> {
    let trace: Value = serde_json::from_str(&Ended::run(command.args(["-o", "-"])).expect(0, "").stdout).unwrap();
    let (events, text) = (list(&trace["traceEvents"]), |value: &Value| value.as_str().unwrap().to_owned());
    let track = |named: &Value| {
        let own = || events.iter().filter(|event| event["tid"] == named["tid"] && event["ph"] != "M");
        let slices = own().filter_map(|event| Some([event["ts"].as_f64()?, event["dur"].as_f64()?]));
        assert!(slices.clone().zip(slices.skip(1)).all(|([start, length], [next, _])| start + length <= next + 1e-3));
        (text(&named["args"]["name"]), own().map(|event| text(&event["name"])).collect())
    };
    events.iter().filter(|event| event["name"] == "thread_name").map(track).collect()
}

#[test]
fn a_rank_that_is_late_then_stopped_then_killed_is_named_each_time() {
    let (dumps, mut launcher) = (tempfile::tempdir().unwrap(), oxccl("run -n 4 --"));
    launcher.env("OXCCL_DUMP_DIR", dumps.path());
    let (mut job, document) = Job::start(&mut launcher, 4);
    let pid = Pid::from_raw(document["ranks"][LATE]["identity"]["pid"].as_i64().unwrap() as i32).unwrap();
    let link = &document["ranks"][0]["links"][0];
    assert!(
        link["peer"] == 1
            && link["sent_bytes"].as_u64() >= Some((STEPS * COUNT + (32 << 10)) as u64)
            && link["errors"] == 0,
        "{link}"
    );
    let held_up = format!("pid {pid}): idle, after all_reduce #{STEPS}");
    says(
        &mut job.command("status"),
        &[
            "4 ranks on CPUs",
            "0-1,3 waiting barrier #13",
            "Held up by rank 2 (",
            &held_up,
            "Late rank 2 (",
            "Awaited rank 2 for",
        ],
    );
    says(&mut oxccl(&format!("status --all --pid {pid}")), &["0 waiting barrier #13", "3 waiting barrier #13"]);
    let live = tracks(&mut job.command("trace"));
    assert!(live.len() == 4 && live[3].0.starts_with("rank 3 of "), "{live:?}");
    for name in ["group of 2", "recv #1 from rank 2", "all_reduce #1", "barrier #13", "barrier #13 waits for rank 2"] {
        assert!(live[3].1.iter().any(|it| it == name), "{name}: {live:?}");
    }

    kill_process(pid, Signal::STOP).unwrap();
    job.status_when(|communicator| communicator["ranks"][LATE]["state"] == "stopped");

    kill_process(pid, Signal::KILL).unwrap();
    job.0.wait().unwrap();
    let phrases = [
        "0-1,3 failed barrier #13",
        "no record of rank 2",
        "ranks 0-1,3: barrier #13 needs rank 2, whose process has ended",
        "Held up by rank 2:",
    ];
    // A job that was given up for its short pauses may have left dumps too.
    let only_this = format!("--communicator={}", document["communicators"][0]["communicator"].as_str().unwrap());
    says(oxccl("status").arg(dumps.path()).arg(&only_this), &phrases);
    assert!(
        tracks(oxccl("trace").arg(dumps.path()).arg(only_this))
            .iter()
            .all(|(_, names)| names.last().unwrap() == "failure")
    );
    Ended::run(&mut job.command("status")).expect(1, "has no ranks");
}

#[test]
fn hosts_are_merged_and_their_chain_leads_to_the_late_rank() {
    let ((_job, document), _other) =
        (Job::start(&mut oxccl("run -n 6 --"), 2), Job::start(&mut oxccl("run -n 3 --"), 1));
    let links = || list(&document["ranks"]).iter().flat_map(|rank| list(&rank["links"]));
    assert!(
        links().any(|link| link["received_bytes"].as_u64() > Some(COUNT as u64)) && links().all(|it| it["errors"] == 0)
    );
    let fingerprint = &document["communicators"][0]["communicator"].as_str().unwrap()[..7];
    says(&mut oxccl(&format!("status -c {}", fingerprint.to_uppercase())), &["6 ranks on CPUs"]);

    // What each host alone would have saved.
    let folder = tempfile::tempdir().unwrap();
    let files = [0, 1, 2].map(|host| folder.path().join(format!("host{host}.json")));
    for (file, ranks) in files.iter().zip(list(&document["ranks"]).chunks(2)) {
        let mut part = document.clone();
        part["ranks"] = json!(ranks);
        fs::write(file, part.to_string()).unwrap();
    }
    says(oxccl("status").args([&files[0], &files[2]]), &["no record of ranks 2-3", ": no record was read"]);
    let mut all = oxccl("status --json -");
    let merged = Ended::run(all.args(&files[1..]).stdin(File::open(&files[0]).unwrap())).expect(0, "").stdout;
    assert_eq!(serde_json::from_str::<Value>(&merged).unwrap(), document);
}

#[test]
fn a_late_rank_is_found_among_gpus() {
    for ranks_per_host in [3, 2] {
        let mut launcher = simulated(oxccl("run -n 3 --"));
        launcher.env("OXCCL_SIM_GPUS", "3");
        let (job, _) = Job::start(&mut launcher, ranks_per_host);
        says(&mut job.command("status"), &["3 ranks on GPUs", "Held up by rank 2 (", "gpu 2"]);
    }
}

#[test]
fn a_dump_of_the_first_version_is_still_read() {
    says(oxccl("status").arg(FIXTURE), &["0 failed barrier #13", "no record of ranks 1-3", "whose process has ended"]);
    let folder = tempfile::tempdir().unwrap();
    let fixture = Path::new(FIXTURE).canonicalize().unwrap();
    let ended = Ended::run(oxccl("trace").arg(fixture).current_dir(&folder)).expect(0, "lacks ranks 1-3");
    assert_eq!(ended.stdout, "oxccl-trace.json has 1 track. Open it in Perfetto\n");
    Ended::run(oxccl("status").arg(folder.path()))
        .expect(1, "oxccl-trace.json: it is not a whole file of oxccl's records");
}

#[test]
fn a_bad_file_is_refused_by_name() {
    let (folder, dump) = (tempfile::tempdir().unwrap(), fs::read_to_string(FIXTURE).unwrap());
    let path = folder.path().join("bad.json");
    for (content, words) in [
        ("", "it is empty"),
        (&dump[..dump.len() / 2], "it is not a whole file of oxccl's records: EOF"),
        (&format!("{dump}rubbish"), "it is not a whole file"),
        (&dump.replace("\"version\":1", "\"version\":2"), "its version is 2, and this oxccl reads versions 1 to 1"),
        (&dump.replace("\"size\":4", "\"size\":2"), "a record of 2 ranks names rank 3"),
    ] {
        fs::write(&path, content).unwrap();
        for command in ["status", "trace -o -"] {
            Ended::run(oxccl(command).arg(FIXTURE).arg(&path)).expect(1, &format!("bad.json: {words}"));
        }
    }
    fs::write(folder.path().join("good.json"), &dump).unwrap();
    assert!(Ended::run(oxccl("status").arg(folder.path())).expect(0, "bad.json: ").stdout.contains("failed"));
    Ended::run(&mut oxccl("status absent.json")).expect(1, "cannot read absent.json");
    Ended::run(oxccl("status -c xyz").arg(FIXTURE)).expect(1, "--communicator xyz is none of");

    // As PowerShell saves it, and with words that would steer a terminal.
    let text = format!("\u{feff}{}\r\n", dump.replace("has ended", "has ended\\u001b[2J"));
    fs::write(&path, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    says(oxccl("status").arg(&path), &["has ended?[2J"]);
}
