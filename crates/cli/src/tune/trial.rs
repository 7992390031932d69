//! Trying a key's candidates, in runs of `oxccl bench`.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use oxccl_core::tuning::{self, Assignments, Key, Scope, Sharing, Values};
use serde_json::Value;

use super::Args;

const K: usize = 1 << 10;
const M: usize = 1 << 20;
/// Less could be noise.
const LEAST_GAIN: f64 = 1.03;

pub struct Bench<'a> {
    pub scope: &'a Scope,
    pub args: &'a Args,
}

pub struct Verdict {
    pub best: usize,
    /// The other candidates, each with the speedup that it reached in three rounds of four.
    pub speedups: Vec<(usize, f64)>,
}

impl Bench<'_> {
    /// Machines drift, so a candidate is compared only with the present value's run in the same round.
    pub fn try_candidates(&self, key: Key, values: Values) -> Result<Verdict> {
        let (candidates, workloads) = trial_of(key, self.scope.sharing);
        let others = candidates.iter().copied().filter(|&candidate| candidate != values[key]);
        let candidates = Vec::from_iter([values[key]].into_iter().chain(others));
        let mut times = vec![Vec::new(); candidates.len()];
        for round in (0..self.args.rounds).filter(|_| candidates.len() > 1) {
            for index in (0..candidates.len()).map(|turn| (round + turn) % candidates.len()) {
                let mut values = values;
                values.apply(&Assignments([(key, candidates[index])].into()));
                let runs = workloads.iter().map(|workload| self.time(workload, &values));
                times[index].push(geometric_mean(&runs.collect::<Result<Vec<_>>>()?));
            }
        }
        Ok(Verdict::of(&candidates, &times))
    }

    /// The geometric mean of the slowest rank's times. A wrong result is an error.
    fn time(&self, workload: &str, values: &Values) -> Result<f64> {
        let (Args { ranks, processes, iters, .. }, overrides) = (self.args, values.assignments().to_string());
        let mut words = format!("bench {workload} -n {ranks} -a 3 --json");
        words.extend(
            processes.then(|| " --processes".into()).into_iter().chain(iters.map(|it| format!(" --iters {it}"))),
        );
        let mut command = Command::new(env::current_exe().context("cannot find this program to run its benchmarks")?);
        command.args(words.split(' ')).env(tuning::FILE, tuning::NO_FILE).env(tuning::OVERRIDES, &overrides);
        let output = command.stdin(Stdio::null()).output().context("cannot start a benchmark")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`OXCCL_TUNING={overrides} oxccl {words}` failed:\n{}", complaint.trim_end());
        let report: Value = serde_json::from_slice(&output.stdout).context("cannot read a benchmark's report")?;
        let rows = report["results"].as_array().into_iter().flatten();
        let times =
            rows.flat_map(|row| [&row["in_place"]["time_us"], &row["out_of_place"]["time_us"], &row["fused_us"]]);
        let times = Vec::from_iter(times.filter_map(Value::as_f64).filter(|&time| time > 0.0));
        ensure!(!times.is_empty(), "`oxccl {words}` timed nothing");
        Ok(geometric_mean(&times))
    }
}

impl Verdict {
    /// From each candidate's time in each round. The first candidate is the present value.
    fn of(candidates: &[usize], times: &[Vec<f64>]) -> Self {
        let speedup = |theirs: &Vec<f64>| {
            let mut ratios = Vec::from_iter(times[0].iter().zip(theirs).map(|(present, theirs)| present / theirs));
            ratios.sort_by(f64::total_cmp);
            ratios[ratios.len() / 4]
        };
        let speedups =
            Vec::from_iter(candidates.iter().copied().zip(times).skip(1).map(|(it, times)| (it, speedup(times))));
        let best = speedups.iter().filter(|it| it.1 >= LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1));
        Self { best: best.map_or(candidates[0], |it| it.0), speedups }
    }
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// A key's candidates, and the arguments of benchmarks that it affects. On a GPU, graphs leave out the launches.
fn trial_of(key: Key, sharing: Option<Sharing>) -> (&'static [usize], &'static [&'static str]) {
    const LARGE_ON_GPU: &[&str] = &["all_reduce -b 1M -e 64M -f 8 -G 1"];
    match key {
        // Never the other way: the benchmark's buffers are aligned, which hides the worst case of `rep movsb`.
        Key::VectorCopies => (&[1], &["all_reduce -b 8K -e 2M -f 4", "all_gather -b 8K -e 2M -f 4"]),
        Key::OneShotBytes => (&[K, 4 * K, 16 * K, 64 * K, 256 * K], &["all_reduce -b 512 -e 256K"]),
        Key::StepBytes => (
            &[64 * K, 128 * K, 256 * K, 512 * K, M],
            &["all_reduce -b 256K -e 16M -f 8", "all_to_all -b 256K -e 4M -f 4"],
        ),
        Key::OneWayBytes => (&[16 * K, 64 * K, 256 * K, M], &["broadcast -b 64K -e 4M -f 4"]),
        Key::StagedBytes => (&[K, 4 * K, 16 * K, 64 * K, 256 * K], &["all_reduce -b 2K -e 256K -R 2"]),
        Key::StreamBytes => (&[2 * M, 8 * M, 16 * M, 64 * M], &["all_gather -b 2M -e 32M -f 4"]),
        Key::FarNanoseconds => (&[0, 300, 450, 900], &["broadcast -b 8K -e 2M -f 4"]),
        Key::PollPauses => (&[0, 1, 2, 4], &["all_reduce -b 8 -e 512 -f 4"]),
        // More would always be faster, at the cost of the work that a GPU does meanwhile.
        Key::Blocks if sharing == Some(Sharing::Distinct) => (&[16, 32, 64], LARGE_ON_GPU),
        Key::Blocks => (&[16, 32, 64, 256], LARGE_ON_GPU),
        Key::PacketTraffic => (&[96 * K, 256 * K, 768 * K, 2 * M], &["all_reduce -b 16K -e 1M -G 1"]),
        Key::NormPacketTraffic => (&[0, M, 2 * M], &["rmsnorm --hidden 4096 --tokens 8,32,128 -G 1"]),
        Key::PacketThreads => (&[64, 256, K], &["all_reduce -b 1K -e 64K -f 4 -G 1"]),
        Key::RoundBytes => (&[4 * M, 8 * M, 16 * M, 64 * M], &["all_reduce -b 16M -e 64M -f 4 -G 1"]),
        Key::PieceBytes => (&[512, 2 * K, 8 * K], &["all_reduce -b 256K -e 4M -G 1"]),
        Key::FusedBytes => (&[K, 4 * K, 16 * K], &["all_reduce -b 2K -e 16K -m 16"]),
        Key::LaneBytes => (&[8 * K, 16 * K, 64 * K], &["sendrecv -b 256K -e 16M -f 8 -G 1"]),
        Key::StaggerNanoseconds => (&[0, 1000, 1500, 2200], &["all_reduce -b 1K -e 64K -f 8"]),
        Key::RailBytes => unreachable!("one host's ranks have no such key"),
    }
}

#[cfg(test)]
mod tests {
    use oxccl_core::tuning::Kind;

    use super::*;

    #[test]
    fn only_a_steady_gain_changes_a_value() {
        let best = |others: &[[f64; 5]]| {
            let times = Vec::from_iter([[10.0, 30.0, 10.0, 30.0, 10.0]].iter().chain(others).map(Vec::from));
            Verdict::of(&[0, 1, 2], &times).best
        };
        let (tie, lucky) = ([9.9, 29.7, 9.9, 29.7, 9.9], [5.0, 10.0, 5.0, 31.0, 11.0]);
        assert_eq!(best(&[tie, lucky]), 0);
        assert_eq!(best(&[[9.0, 27.0, 9.0, 27.0, 9.0], [8.0, 24.0, 50.0, 24.0, 8.0]]), 2);
    }

    #[test]
    fn candidates_are_within_the_limits() {
        for &key in Key::ALL.iter().filter(|key| key.kind() != Kind::Cluster) {
            assert!(trial_of(key, None).0.iter().all(|value| key.limits().contains(value)), "{key:?}");
        }
    }
}
