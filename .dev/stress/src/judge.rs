//! Whether what happened in a trial is what oxccl promises.

use std::collections::BTreeSet;

use crate::director::{Record, Story};
use crate::event::{Failure, Outcome};
use crate::rank::Disagreement;
use crate::trial::{Fault, Moment, Platform, Resource, Trial};

/// How an error of a split says that its numbers are those of the new communicator.
const NEW_RANKS: &str = "whose ranks are ";

/// How an error accounts for the fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Account {
    /// It names the culprit.
    Named,
    /// It names a rank that met the fault in another communicator, and then left this one.
    Relayed,
    /// Set-up timed out, since the culprit was lost before any rank had heard from it.
    NeverCame,
    /// The culprit was lost in set-up before it had said which rank it was.
    Nameless,
}

/// Every breach of a promise.
pub fn breaches(trial: &Trial, record: &Record) -> Vec<String> {
    let mut breaches = Vec::from_iter(record.leftovers.iter().map(|it| format!("left behind: {it}")));
    if record.has_hung {
        breaches.push(format!("a hang: nothing happened for {} s", trial.hang));
    }
    let has_no_id = record.ranks.iter().any(|story| story.outcome.is_none()) && failure(record, trial.maker).is_some();
    for (rank, story) in record.ranks.iter().enumerate() {
        let is_killed = trial.fault == Fault::Kill && rank == trial.victim && record.strike.is_some()
            || trial.second_victim == Some(rank);
        let mut blame = |breach: String| breaches.push(format!("rank {rank}: {breach}"));
        match &story.outcome {
            Some(Outcome::Wrong(what)) => blame(format!("a wrong success: {what}")),
            Some(Outcome::Finished) if must_fail(trial, rank) => blame("no error".into()),
            Some(Outcome::Failed(failure)) if account(trial, record, rank, failure).is_none() => {
                blame(format!("the error does not name the fault: {}", failure.message));
            }
            None if !is_killed && !has_no_id && !record.has_hung => blame("it ended with no outcome".into()),
            _ => {}
        }
        if let Some(death) = story.death.as_ref().filter(|_| !is_killed && !record.has_hung) {
            blame(format!("a crash: {death}"));
        }
        let survivors = Vec::from_iter(trial.survivors(rank).into_iter().filter(|&it| Some(it) != trial.second_victim));
        if trial.recovers && survivors.contains(&rank) && !record.has_hung && story.recovery != Some(Ok(survivors)) {
            blame(format!("a wrong recovery: {:?}", story.recovery));
        }
        leftovers(trial, rank, story).for_each(|it| blame(format!("left behind: {it}")));
    }
    let is_due = !matches!(trial.fault, Fault::None | Fault::Limit { .. });
    if is_due && record.strike.is_none() && breaches.is_empty() {
        breaches.push("the fault never came".into());
    }
    breaches.extend(crate::soak::growth(record));
    breaches
}

/// Whether a busy machine may have made a live rank later than the trial's short timeout. Only a longer one can tell.
pub fn is_void(trial: &Trial, record: &Record) -> bool {
    let is_premature = |rank| {
        failure(record, rank).filter(|failure| failure.message.contains("past its timeout")).is_some_and(|failure| {
            // Half the timeout had passed before the fault.
            let is_early = record.strike.is_some_and(|strike| failure.at < strike.at + trial.timeout as f64 / 2.0);
            is_early || trial.fault != Fault::Stop && account(trial, record, rank, failure).is_none()
        })
    };
    let lost_a_live_rank =
        |story: &Story| matches!(&story.recovery, Some(Ok(members)) if members.len() + 1 < trial.size());
    trial.needs_timeout() && (0..trial.size()).any(is_premature)
        || trial.fault == Fault::Stop && record.ranks.iter().any(lost_a_live_rank)
}

pub fn failure(record: &Record, rank: usize) -> Option<&Failure> {
    if let Some(Outcome::Failed(failure)) = &record.ranks[rank].outcome { Some(failure) } else { None }
}

/// The job ends with a barrier, which the victim enters only after the fault.
fn must_fail(trial: &Trial, rank: usize) -> bool {
    let is_fatal =
        !matches!(trial.fault, Fault::None | Fault::Pause(_) | Fault::Sever(_) | Fault::Reset | Fault::Limit { .. });
    // A rank that was stopped finds that the others have entered that barrier.
    is_fatal && trial.moment != Moment::Teardown && !(trial.fault == Fault::Stop && rank == trial.victim)
}

/// The ranks, one of which an error of `rank` must name.
fn culprits(trial: &Trial, record: &Record, rank: usize) -> Vec<usize> {
    let Trial { victim, ref hosts, .. } = *trial;
    let all = 0..trial.size();
    match trial.fault {
        Fault::None | Fault::Pause(_) => Vec::new(),
        // Whatever becomes of a process after its last call is no error.
        Fault::Kill | Fault::Stop if trial.moment == Moment::Teardown => Vec::new(),
        Fault::Stop if rank == victim => all.collect(),
        Fault::Cut => all.filter(|&other| (hosts[other] == hosts[victim]) != (hosts[rank] == hosts[victim])).collect(),
        Fault::Sever(peer) => all.filter(|&other| [hosts[victim], hosts[peer]].contains(&hosts[other])).collect(),
        Fault::Reset => record.other_end.map_or(Vec::new(), |other| vec![victim, other]),
        Fault::Deadlock(_) | Fault::Limit { on_all: true, .. } => all.collect(),
        _ => vec![victim],
    }
}

/// `None` if the error is wrong.
pub fn account(trial: &Trial, record: &Record, rank: usize, error: &Failure) -> Option<Account> {
    let Failure { message, members, .. } = error;
    let culprits = Some(culprits(trial, record, rank)).filter(|culprits| !culprits.is_empty())?;
    let named = BTreeSet::from_iter(named(message).into_iter().filter_map(|named| members.get(named).copied()));
    // A message says whose it is, which names no culprit.
    let is_own_fault =
        matches!(trial.fault, Fault::Abort | Fault::Revoke | Fault::Mismatch(_) | Fault::Limit { .. } | Fault::Stop);
    let names_culprit = culprits.iter().any(|it| named.contains(it) && (*it != rank || is_own_fault));
    let is_in_set_up = error.moment == Moment::SetUp && trial.may_never_come();
    if message.contains("past its timeout") && trial.fault != Fault::Stop {
        let had_joined = record.strike.is_some_and(|strike| strike.moment != Moment::SetUp);
        return (is_in_set_up && names_culprit && !had_joined).then_some(Account::NeverCame);
    }
    let is_named = match trial.fault {
        Fault::Mismatch(field) => {
            let words = Disagreement::draw(trial, field).words();
            names_culprit && message.contains("disagree") && words.iter().all(|words| message.contains(words))
        }
        Fault::Limit { resource, .. } => {
            message.contains(remedy(resource)) && (names_culprit || culprits.contains(&rank))
        }
        Fault::Deadlock(_) => message.contains("deadlock") && named.contains(&trial.victim) && named.len() > 1,
        _ => names_culprit,
    };
    let has_left_for_it =
        |&other: &usize| other != rank && failure(record, other).is_some_and(|it| it.is_aside || error.is_aside);
    // Hosts find each other through the maker, and those that wait for it to do so miss each other.
    let is_nameless = ["a rank that came earlier", "a rank on the host of"].iter().any(|words| message.contains(words))
        || culprits.contains(&trial.maker) && message.contains("the process that made the unique id")
        || trial.fault == Fault::Stop && trial.victim == trial.maker && trial.platform == Platform::Switch;
    [
        (is_named, Account::Named),
        (named.iter().any(has_left_for_it), Account::Relayed),
        (is_in_set_up && is_nameless, Account::Nameless),
    ]
    .into_iter()
    .find_map(|(holds, account)| holds.then_some(account))
}

/// The ranks in a message, by their numbers in the communicator that was called.
fn named(message: &str) -> Vec<usize> {
    let numbers = |text: &str| -> Vec<usize> {
        let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        text.split("rank ").skip(1).filter_map(number).collect()
    };
    let list = message.split_once(NEW_RANKS).and_then(|(_, rest)| rest.split_inclusive(']').next());
    let Some(old) = list.and_then(|list| serde_json::from_str::<Vec<usize>>(list).ok()) else {
        return numbers(message);
    };
    let (own, quoted) =
        message.split_once("has failed: ").filter(|it| it.0.starts_with("split")).unwrap_or(("", message));
    numbers(own).into_iter().chain(numbers(quoted).into_iter().filter_map(|new| old.get(new).copied())).collect()
}

fn remedy(resource: Resource) -> &'static str {
    match resource {
        Resource::Descriptors => "`ulimit -n`",
        Resource::AddressSpace => "`ulimit -v`",
        Resource::Threads => "`ulimit -u`",
        Resource::FileSize => "`ulimit -f`",
    }
}

/// After a set-up that failed, the id's maker and a rank with an excuse go on telling those that have yet to come.
fn leftovers<'a>(trial: &Trial, rank: usize, story: &'a Story) -> impl Iterator<Item = &'a String> {
    let mut messengers = Vec::new();
    if let Some(Outcome::Failed(failure)) = &story.outcome {
        messengers.extend((rank == trial.maker && failure.moment == Moment::SetUp).then_some("thread oxccl-matcher"));
        messengers.extend((failure.kind == "System").then_some("thread oxccl-excuse"));
    }
    if story.leftovers.iter().any(|held| messengers.contains(&held.as_str())) {
        messengers.extend(["descriptor of socket", "descriptor of anon_inode"]);
    }
    story.leftovers.iter().filter(move |held| !messengers.iter().any(|kind| held.starts_with(kind)))
}
