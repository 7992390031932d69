//! What a recorder held at one moment. Times are nanoseconds since 1970, by its host's clock.

use serde::{Deserialize, Serialize};

/// One rank of one communicator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Who it is.
    pub identity: Identity,
    /// When the recorder was read.
    pub taken_at_ns: u64,
    /// The communicator's first failure.
    pub failure: Option<String>,
    /// Its waits that have lasted 0.2 s, and some shorter ones. After a failure, those that it had then.
    pub waits: Vec<Waiting>,
    /// How many calls it has made in all. Each send and receive of a group counts.
    pub calls_made: u64,
    /// The last of them, the oldest first.
    pub calls: Vec<RecordedCall>,
    /// For the peers of which something has been counted, in their order.
    pub links: Vec<LinkRecord>,
}

/// Who a rank is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The communicator's fingerprint, as 16 hexadecimal digits.
    pub communicator: String,
    /// Its number in the communicator.
    pub rank: usize,
    /// The communicator's ranks.
    pub size: usize,
    /// `cpu`, or `gpu` and its number.
    pub device: String,
    /// Whether it has links. If not, all ranks share memory.
    pub is_cluster: bool,
    /// The machine's name.
    pub host: String,
    /// Its process, by the number that this has in its own namespace.
    pub pid: u32,
    /// When its set-up began.
    pub started_at_ns: u64,
}

/// A call that waits for other ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    /// As in messages, such as `all_reduce #41`.
    pub call: String,
    /// The first of the ranks that it waits for, as far as it knows.
    pub peers: Vec<usize>,
    /// When it began to wait.
    pub since_ns: u64,
    /// The cycle, if it seems to be in a deadlock that another thread could still end.
    pub suspicion: Option<String>,
}

/// One call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedCall {
    /// Such as `all_reduce`, `send`, `wait_signal` or `split`.
    pub name: String,
    /// Collectives share one count, which all ranks agree on. So do the calls that change the communicator. Sends and
    /// receives have one for each peer and direction, and signals one for each peer and signal.
    pub number: u64,
    /// The other end of a message or a signal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<usize>,
    /// For a collective that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<usize>,
    /// For a put or a wait.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signal: Option<u8>,
    /// The call's count of elements.
    pub count: u64,
    /// Their type, if it moves data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
    /// The size of that many.
    pub bytes: u64,
    /// For a reduction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// When it was made.
    pub begin_ns: u64,
    /// When it returned. A small call on the host that was not kept waiting has none, and took microseconds at most.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_ns: Option<u64>,
    /// How far it is.
    pub state: CallState,
    /// On a GPU, the driver's number for the stream on which it was queued. The default stream's has the top bit set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<u64>,
}

/// How far a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    /// It has not returned.
    Running,
    /// It has finished.
    Done,
    /// It is on a stream, and may since have finished.
    Queued,
    /// It is in a graph, whose replays are not recorded.
    Captured,
    /// It had not returned when the communicator failed.
    Failed,
}

/// What has passed between a rank and one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkRecord {
    /// The other end.
    pub peer: usize,
    /// Where all ranks share memory, a collective counts as the least that it must move.
    pub sent_bytes: u64,
    /// Likewise. Puts count only for their sender there.
    pub received_bytes: u64,
    /// What had to be sent or tried again.
    pub retries: u64,
    /// What broke.
    pub errors: u64,
    /// How long this rank has waited for the peer, in waits of some milliseconds or more.
    pub waited_ns: u64,
}

/// The part of a recorder that seldom changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Notes {
    pub identity: Identity,
    pub failure: Option<String>,
    pub waits: Vec<Waiting>,
}
