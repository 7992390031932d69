//! The tables of a chaos run, in Markdown.

use std::collections::BTreeMap;

use crate::chaos::Kind;
use crate::event::Outcome;
use crate::judge::{self, Account};
use crate::runner::Verdict;
use crate::trial::{Fault, Moment, SILENCE, name};

/// What is promised of a death, an abort and a destroy, in seconds. A disagreement and a reset are held to it too.
const PROMPT: f64 = 1.0;
/// No time is promised for the proof of a deadlock, which counts threads twice.
const PROOF: f64 = 5.0;
/// A host is promised to count as silent within 30 s, under a setting of 25 s.
const BEYOND_SILENCE: f64 = 5.0;

/// Returns the trials in which a time was over its limit.
pub fn print(verdicts: &[Verdict]) -> Vec<String> {
    print_counts(verdicts);
    let mut rows: BTreeMap<_, Vec<f64>> = BTreeMap::new();
    let (mut accounts, mut late) = (Vec::new(), Vec::new());
    for verdict @ Verdict { trial, record, .. } in verdicts {
        let (Some(strike), Some(kind)) = (record.strike, Kind::of(trial.fault)) else { continue };
        let mut times = Vec::new();
        for (rank, failure) in (0..trial.size()).filter_map(|rank| Some((rank, judge::failure(record, rank)?))) {
            let account = judge::account(trial, record, rank, failure);
            accounts.extend(account);
            // One connection or pair of hosts may not be needed until a later step.
            let is_partial = matches!(kind, Kind::Reset | Kind::Sever);
            let took = failure.at - if is_partial { strike.at.max(failure.since) } else { strike.at };
            times.extend(match kind {
                _ if account == Some(Account::NeverCame) || kind == Kind::Stop && rank == trial.victim => None,
                Kind::Stop => {
                    Some((format!("{}, beyond the timeout", name(&kind)), took - trial.timeout as f64, PROMPT))
                }
                Kind::Cut | Kind::Sever => Some((name(&kind), took, SILENCE as f64 + BEYOND_SILENCE)),
                Kind::Deadlock => Some((name(&kind), took, PROOF)),
                _ => Some((name(&kind), took, PROMPT)),
            });
        }
        times.extend(record.abort_took.map(|took| ("the abort or revoke call".into(), took, PROMPT)));
        // A stopped rank's own destroy includes the stop.
        let is_running = |rank: &usize| *rank != trial.victim || !matches!(trial.fault, Fault::Stop | Fault::Pause(_));
        let destroys = (0..trial.size()).filter(is_running).filter_map(|rank| record.ranks[rank].leaving_took);
        times.extend(destroys.map(|took| ("the destroy call".into(), took, PROMPT)));
        if let Some((what, took, _)) = times.iter().find(|(_, took, limit)| took > limit) {
            late.push(format!("LATE: {what} took {took:.3} s. It {}", verdict.describe()));
        }
        for (what, took, limit) in times {
            rows.entry((what, limit as u64)).or_default().push(took.max(0.0));
        }
    }

    println!("| Milliseconds | Times | Median | 90% | 99% | Most | Limit |\n|---|--:|--:|--:|--:|--:|--:|");
    for ((what, limit), times) in &mut rows {
        times.sort_by(f64::total_cmp);
        let at = |share: f64| format!("{:.1}", 1e3 * times[((times.len() - 1) as f64 * share).round() as usize]);
        println!("| {what} | {} | {} | {} |", times.len(), [0.5, 0.9, 0.99, 1.0].map(at).join(" | "), limit * 1000);
    }
    let count = |account| accounts.iter().filter(|&&it| it == account).count();
    println!(
        "\nErrors: {} named the culprit, {} a rank that had met it in another communicator, {} timed out in set-up for \
         a rank that never came, and {} lost one that had not said its number.",
        count(Account::Named),
        count(Account::Relayed),
        count(Account::NeverCame),
        count(Account::Nameless)
    );
    let void_runs = verdicts.iter().flat_map(|verdict| &verdict.void_runs);
    println!("Runs that were repeated with a longer timeout: {}", void_runs.clone().count());
    late.extend(void_runs.map(|story| format!("VOID: a timeout did not name the fault. It {story}")));
    late
}

fn print_counts(verdicts: &[Verdict]) {
    let mut rows: BTreeMap<_, [usize; 6]> = BTreeMap::new();
    let mut platforms: BTreeMap<_, usize> = BTreeMap::new();
    for Verdict { trial, record, .. } in verdicts {
        let (Some(strike), Some(kind)) = (record.strike, Kind::of(trial.fault)) else { continue };
        // It had no connection just then.
        if kind == Kind::Reset && record.other_end.is_none() {
            continue;
        }
        let row = rows.entry(kind).or_default();
        row[0] += 1;
        row[match strike.moment {
            Moment::SetUp => 1,
            Moment::Step(_) => 2,
            Moment::Teardown => 3,
        }] += 1;
        row[4] += usize::from(record.ranks.iter().all(|story| matches!(story.outcome, None | Some(Outcome::Finished))));
        row[5] += usize::from(record.ranks.iter().any(|story| story.recovery.is_some()));
        *platforms.entry(trial.platform).or_default() += 1;
    }
    println!("| Fault | Trials | In set-up | In calls | In teardown | Finished unharmed | Shrunk, and went on |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (kind, row) in &rows {
        println!("| {} | {} |", name(kind), row.map(|count| count.to_string()).join(" | "));
    }
    let shares: Vec<_> = platforms.iter().map(|(platform, count)| format!("{} {count}", name(platform))).collect();
    println!("\nFaults: {} ({})\n", platforms.values().sum::<usize>(), shares.join(", "));
}
