//! The report as text: for each communicator its ranks, what holds them up, and its links.

use std::collections::{BTreeMap, BTreeSet};

use super::links;
use super::ranks::{Communicator, Runs, State, short};
use super::report::{Member, Report, Row, Summary};
use super::table::Table;
use crate::units::{self, counted};

/// Rows are folded further until there are so few.
const MOST_ROWS: usize = 16;
/// Of each kind of remark.
const MOST_REMARKS: usize = 4;

pub fn of(report: &Report, communicators: &[Communicator], all: bool) -> String {
    let page = |(summary, communicator)| Page { report, communicators, summary, communicator, all }.text();
    let mut parts = Vec::from_iter(report.communicators.iter().zip(communicators).map(page));
    parts.extend(report.clocks.iter().map(|(host, &ahead)| {
        let way = if ahead > 0.0 { "ahead" } else { "behind" };
        format!("The clock of {host} is {} {way}, which has been allowed for.\n", time(ahead.abs()))
    }));
    parts.join("\n")
}

fn time(seconds: f64) -> String {
    units::time(seconds * 1e6)
}

/// Which ranks of one state share a row. Each passes over more than the one before.
#[derive(Clone, Copy, PartialEq)]
enum Fold {
    Equal,
    AnyWaits,
    AnyPeer,
    AnyNumber,
}

impl Fold {
    /// Each group, with what its calls have in common.
    fn apply(self, rows: &[Row]) -> Vec<(String, Vec<&Row>)> {
        let ends: &[&str] = match self {
            Self::Equal | Self::AnyWaits => &[],
            Self::AnyPeer => &[" to ", " from "],
            Self::AnyNumber => &[" to ", " from ", " #"],
        };
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            let mut call = call(row);
            call.truncate(ends.iter().filter_map(|end| call.find(end)).min().unwrap_or(call.len()));
            groups.entry((row.state, call, (self == Self::Equal).then_some(&row.waits_for))).or_default().push(row);
        }
        groups.into_iter().map(|((_, call, _), rows)| (call, rows)).collect()
    }
}

struct Page<'a> {
    report: &'a Report,
    communicators: &'a [Communicator],
    summary: &'a Summary,
    communicator: &'a Communicator,
    all: bool,
}

impl Page<'_> {
    fn text(&self) -> String {
        let identities = || self.communicator.ranks.values().map(|rank| &rank.record.identity);
        let hosts = BTreeSet::from_iter(identities().map(|it| &it.host)).len();
        let kinds = BTreeSet::from_iter(identities().map(|it| if it.device == "cpu" { "CPUs" } else { "GPUs" }));
        let (name, size, kinds) =
            (self.communicator.name(), counted(self.summary.size, "rank"), Vec::from_iter(kinds).join(" and "));
        let mut text =
            format!("Communicator {name}: {size} on {kinds}, read on {}\n\n{}", counted(hosts, "host"), self.ranks());

        let missing = Some(&self.summary.missing).filter(|missing| !missing.is_empty());
        let remarks = [
            (
                "Missing",
                Vec::from_iter(
                    missing.map(|it| format!("no record of {it}: ended, not started, or on a host that was not read")),
                ),
            ),
            ("Failure", self.sayings(|rank| Vec::from_iter(&rank.failure))),
            ("Suspicion", self.sayings(|rank| rank.waits.iter().flat_map(|wait| &wait.suspicion).collect())),
            ("Held up by", self.roots()),
            ("Cycle", Vec::from_iter(self.cycle())),
            ("Late", self.latecomers()),
            ("Awaited", Vec::from_iter(self.most_awaited())),
        ];
        text.extend(remarks.iter().any(|(_, lines)| !lines.is_empty()).then_some('\n'));
        for (title, mut lines) in remarks {
            if lines.len() > MOST_REMARKS + 1 && !self.all {
                let rest = lines.split_off(MOST_REMARKS);
                lines.push(format!("and {} more, which --all shows", rest.len()));
            }
            for (nth, line) in lines.iter().flat_map(|line| line.lines()).enumerate() {
                text += &format!("  {:<12}{line}\n", if nth == 0 { title } else { "" });
            }
        }
        text + &links::table(self.communicator, self.all).map_or(String::new(), |table| format!("\n{table}"))
    }

    fn ranks(&self) -> Table<6> {
        let mut groups = Vec::from_iter(self.summary.ranks.iter().map(|row| (call(row), vec![row])));
        for fold in [Fold::Equal, Fold::AnyWaits, Fold::AnyPeer, Fold::AnyNumber] {
            if !self.all && (fold == Fold::Equal || groups.len() > MOST_ROWS) {
                groups = fold.apply(&self.summary.ranks);
            }
        }
        groups.sort_by_key(|(_, rows)| rows[0].rank);
        let cells = |(call, rows): (String, Vec<&Row>)| {
            let longest = rows.iter().map(|row| row.seconds).fold(0.0, f64::max);
            let waits_for = Runs::from_iter(rows.iter().flat_map(|row| row.waits_for.iter().copied()));
            let ranks = Vec::from_iter(rows.iter().map(|row| row.rank));
            let numbers = Runs::from_iter(ranks.iter().copied()).numbers();
            [
                numbers,
                state(rows[0].state).into(),
                call,
                time(longest),
                waits_for.numbers(),
                place(self.communicator, &ranks),
            ]
        };
        Table {
            titles: ["Ranks", "State", "Call", ">For", "Waits for", "Where"],
            rows: groups.into_iter().map(cells).collect(),
        }
    }

    /// What the ranks say, each saying once, and the earliest first.
    fn sayings(&self, of: impl Fn(&oxccl_recorder::Record) -> Vec<&String>) -> Vec<String> {
        let mut sayings = BTreeMap::<_, (u64, Vec<_>)>::new();
        for (&number, rank) in &self.communicator.ranks {
            for saying in of(&rank.record) {
                let saying = saying.replacen(&format!(" on rank {number} "), " ", 1);
                sayings.entry(saying).or_insert((rank.record.taken_at_ns, Vec::new())).1.push(number);
            }
        }
        let mut sayings = Vec::from_iter(sayings);
        sayings.sort_by_key(|(_, (taken_at_ns, _))| *taken_at_ns);
        sayings.into_iter().map(|(saying, (_, ranks))| format!("{}: {saying}", Runs::from_iter(ranks))).collect()
    }

    /// Roots that are doing the same share a line, and one chain.
    fn roots(&self) -> Vec<String> {
        let mut groups = BTreeMap::<_, (Vec<usize>, &[Member])>::new();
        for chain in &self.summary.chains {
            let Some(root) = chain.last() else { continue };
            let doing = self.report.communicators[root.index].row(root.rank).map(|row| (row.state, call(row)));
            groups.entry((doing, root.index)).or_insert((Vec::new(), chain)).0.push(root.rank);
        }
        let mut lines = Vec::new();
        for ((doing, index), (ranks, chain)) in groups {
            let who = format!("{}{}", Runs::from_iter(ranks.iter().copied()), self.elsewhere(&chain[chain.len() - 1]));
            let what = doing.map_or(": no record was read".into(), |(now, call)| {
                format!(" ({}): {}, {call}", place(&self.communicators[index], &ranks), state(now))
            });
            let through = if chain.len() > 2 { format!("\n  through {}", self.path(chain)) } else { String::new() };
            lines.push(format!("{who}{what}{through}"));
        }
        lines
    }

    fn cycle(&self) -> Option<String> {
        let cycle = &self.summary.cycle;
        let round = [&cycle[..], cycle.get(..1)?].concat();
        Some(format!("{}: a deadlock, or their data is not getting through", self.path(&round)))
    }

    fn path(&self, members: &[Member]) -> String {
        const ENDS: usize = 4;
        let mut steps =
            Vec::from_iter(members.iter().map(|member| format!("rank {}{}", member.rank, self.elsewhere(member))));
        if steps.len() > 2 * ENDS + 1 && !self.all {
            steps.splice(ENDS..members.len() - ENDS, [format!("{} more", members.len() - 2 * ENDS)]);
        }
        steps.join(" > ")
    }

    fn elsewhere(&self, member: &Member) -> String {
        if member.communicator == self.summary.communicator {
            String::new()
        } else {
            format!(" of {}", short(&member.communicator))
        }
    }

    fn latecomers(&self) -> Vec<String> {
        let late = &self.summary.late;
        let window = format!("the last {} ({})", counted(late.collectives, "collective"), time(late.seconds));
        let lines = late.ranks.iter().map(|it| {
            let (place, mean) = (place(self.communicator, &[it.rank]), time(it.seconds / it.calls as f64));
            format!("rank {} ({place}): in {} of {window}, by {mean} on average", it.rank, it.calls)
        });
        lines
            .chain(
                (late.ranks.is_empty() && late.collectives > 0)
                    .then(|| format!("no habit among these ranks in {window}")),
            )
            .collect()
    }

    fn most_awaited(&self) -> Option<String> {
        let awaited = &self.summary.awaited;
        let each = awaited.iter().take(MOST_REMARKS).map(|it| format!("rank {} for {}", it.rank, time(it.seconds)));
        (!awaited.is_empty()).then(|| format!("{}, by all peers since set-up", Vec::from_iter(each).join(", ")))
    }
}

fn call(row: &Row) -> String {
    match &row.call {
        Some(call) if row.in_call => call.clone(),
        Some(call) => format!("after {call}"),
        None => "no call yet".into(),
    }
}

fn state(state: State) -> &'static str {
    match state {
        State::Failed => "failed",
        State::Stopped => "stopped",
        State::Waiting => "waiting",
        State::Running => "running",
        State::Queued => "queued",
        State::Idle => "idle",
    }
}

/// Where some ranks that were read are.
fn place(communicator: &Communicator, ranks: &[usize]) -> String {
    let identities = Vec::from_iter(ranks.iter().map(|rank| &communicator.ranks[rank].record.identity));
    let processes = BTreeSet::from_iter(identities.iter().map(|it| (&it.host, it.pid)));
    let (first, hosts) = (identities[0], BTreeSet::from_iter(identities.iter().map(|it| &it.host)).len());
    match (hosts, processes.len()) {
        (1, 1) if ranks.len() == 1 && first.device != "cpu" => {
            format!("{}, pid {}, {}", first.host, first.pid, first.device)
        }
        (1, 1) => format!("{}, pid {}", first.host, first.pid),
        (1, processes) => format!("{}, {processes} processes", first.host),
        _ => format!("{hosts} hosts"),
    }
}
