//! Records as a file.

use oxccl_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

use crate::Record;

/// The version that this build writes. It reads all up to it.
pub const DUMP_VERSION: u32 = 1;
const FORMAT: &str = "oxccl-records";

/// The records of any ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dump {
    #[serde(flatten)]
    heading: Heading,
    /// In no order.
    pub ranks: Vec<Record>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Heading {
    format: String,
    version: u32,
}

impl Dump {
    /// In the current version.
    pub fn new(ranks: Vec<Record>) -> Self {
        Self { heading: Heading { format: FORMAT.into(), version: DUMP_VERSION }, ranks }
    }

    /// One line.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record is plain data") + "\n"
    }

    /// Passes over fields that it does not know. Every rank and peer in the result is below its communicator's size.
    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let garbled = |cause| error!(InvalidArgument, "it is not a whole file of oxccl's records: {cause}");
        let Heading { format, version } = serde_json::from_slice(bytes).map_err(garbled)?;
        ensure!(format == FORMAT, InvalidArgument, "its format is {format:?}, not {FORMAT:?}");
        ensure!(
            (1..=DUMP_VERSION).contains(&version),
            InvalidArgument,
            "its version is {version}, and this oxccl reads versions 1 to {DUMP_VERSION}"
        );
        let dump: Self = serde_json::from_slice(bytes).map_err(garbled)?;
        dump.ranks.iter().try_for_each(Record::validate).map(|()| dump)
    }
}

impl Record {
    pub(crate) fn validate(&self) -> Result<()> {
        /// As many as a signature's root can name.
        const MOST_RANKS: usize = 1 << 24;
        let (rank, size) = (self.identity.rank, self.identity.size);
        ensure!(size <= MOST_RANKS, InvalidArgument, "a record has {size} ranks, which no communicator can");
        let of_calls = self.calls.iter().flat_map(|call| call.peer.into_iter().chain(call.root));
        let of_waits = self.waits.iter().flat_map(|wait| wait.peers.iter().copied());
        let named = of_calls.chain(of_waits).chain(self.links.iter().map(|link| link.peer));
        let highest = named.fold(rank, usize::max);
        ensure!(highest < size, InvalidArgument, "a record of {size} ranks names rank {highest}");
        Ok(())
    }
}
