//! Delivering an excuse.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::settings::SocketSettings;
use oxccl_core::{Error, ErrorKind, ForkSafe, Result, Settings};

use super::Excuse;
use crate::dial::Dialling;
use crate::id::Venue;
use crate::matchmaker::{self, Lease};
use crate::proof::random;
use crate::socket::TICK;
use crate::{UniqueId, Watch};

/// How long a failed call waits for somebody in another process to take its excuse.
const LINGER: Duration = Duration::from_secs(2);
/// How long a courier goes on looking for ranks that come later. After that their warning names the rank.
const LIFETIME: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const REMEMBERED: usize = 256;
/// No communicator is larger, so a size beyond it is itself the fault.
const LARGEST_SIZE: usize = 1 << 20;

/// An excuse that this process has made.
struct Record {
    fingerprint: u64,
    rank: Option<usize>,
    token: u64,
    is_retracted: AtomicBool,
}

static RECORDS: ForkSafe<VecDeque<Arc<Record>>> = ForkSafe::new(VecDeque::new);

/// Lets the other ranks of `id` know that `rank` of `size` will not come, because of `error`. Either number may be out
/// of range. `watch` can cut it short.
pub fn excuse(id: &UniqueId, (rank, size): (usize, usize), error: &Error, watch: &Watch) {
    let is_alone = (rank, size) == (0, 1);
    let (Ok(token), false) = (random().map(u64::from_le_bytes), is_alone) else { return };
    let rank = (rank < size).then_some(rank);
    let size = rank.map(|_| size).filter(|&size| size <= LARGEST_SIZE);
    let record = Arc::new(Record { fingerprint: id.fingerprint(), rank, token, is_retracted: false.into() });
    let mut records = RECORDS.lock();
    if records.len() == REMEMBERED {
        records.pop_front();
    }
    records.push_back(record.clone());
    drop(records);

    let (label, settings) =
        (Excuse::new(token, (rank, size), error.message()).to_label(), Settings::despite_errors().socket);
    let (courier, (report, reports)) = (Courier { id: *id, record, label, settings }, mpsc::channel());
    let _ = oxccl_core::spawn("oxccl-excuse", move || courier.run(&report));
    // A bad argument is refused at once. Ranks with an id for this namespace alone see an exit in other ways.
    let is_hasty =
        error.kind() == ErrorKind::InvalidArgument || matches!(id.venue(), Venue::Here { is_for_one_user: false, .. });
    let start = Instant::now();
    while start.elapsed() < LINGER && watch(&[]).is_ok() {
        match reports.recv_timeout(TICK) {
            Ok(is_safe) if is_safe || is_hasty => break,
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
            _ => {}
        }
    }
}

/// `rank` has come after all. Gives the tokens of the excuses that no longer hold.
pub fn retract(id: &UniqueId, rank: usize) -> Vec<u64> {
    let records = RECORDS.lock();
    let made = records.iter().filter(|it| it.fingerprint == id.fingerprint() && it.rank.unwrap_or(rank) == rank);
    made.inspect(|record| record.is_retracted.store(true, Ordering::Relaxed)).map(|record| record.token).collect()
}

struct Courier {
    id: UniqueId,
    record: Arc<Record>,
    label: Vec<u8>,
    settings: SocketSettings,
}

impl Courier {
    /// After each round it reports whether the excuse would outlast this process.
    fn run(&self, report: &mpsc::Sender<bool>) {
        let (Self { id, label, settings, .. }, venue, start) = (self, self.id.venue(), Instant::now());
        let lease = match &venue {
            Venue::Address { endpoint, rank_0_listens: true } if self.record.rank == Some(0) => {
                Lease::at(endpoint, id, settings).ok()
            }
            _ => None,
        };
        // A maker keeps it for all that come. A hub, or the matchmaker at an address, forgets it when set-up fails.
        let mut is_kept = false;
        // But there the id recurs, and one that asks again is in the next set-up. So each is told once.
        let (recurs, mut hub_has_it) = (matches!(venue, Venue::Address { .. }), false);
        while start.elapsed() < LIFETIME && self.is_wanted() {
            hub_has_it =
                recurs && hub_has_it || self.deliver(Dialling::new(&id.hub(), id.key("set-up"), label, true, settings));
            let matchmaker_has_it =
                is_kept || matchmaker::dial(id, label, settings).is_some_and(|dialling| self.deliver(dialling));
            let is_safe = hub_has_it || matchmaker_has_it && !matchmaker::runs_here(id);
            is_kept = matchmaker_has_it && (recurs || matches!(venue, Venue::Maker(_)));
            let is_awaited = report.send(is_safe).is_ok();
            let is_through = if recurs { hub_has_it && lease.is_none() } else { is_safe || !is_awaited };
            if is_kept && is_through {
                return;
            }
            thread::sleep((start.elapsed() / 4).clamp(TICK, LONGEST_PAUSE));
        }
    }

    fn deliver(&self, dialling: Result<Dialling>) -> bool {
        let (Ok(mut dialling), start) = (dialling, Instant::now()) else { return false };
        while start.elapsed() < self.settings.silence_timeout && self.is_wanted() {
            if let Some(outcome) = dialling.advance(TICK).transpose() {
                return outcome.is_ok();
            }
        }
        false
    }

    fn is_wanted(&self) -> bool {
        !self.record.is_retracted.load(Ordering::Relaxed)
    }
}
