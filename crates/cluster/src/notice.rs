//! A few bytes that a rank posts, and that its attendant shows to any peer that asks. Links play no part, so it works
//! as well after a failure.

use std::sync::PoisonError;
use std::time::Duration;

use oxccl_core::{Breach, ErrorKind, Result};

use crate::mesh::{Fate, Label};
use crate::{Cluster, Route};

/// For a host that had gone silent to show that it is back: enough to lose a packet.
const SECOND_CHANCE: Duration = Duration::from_millis(1200);

/// A request for a peer's notice.
pub struct Enquiry {
    peer: usize,
    call: oxccl_net::Enquiry,
}

/// What came of an [`Enquiry`].
pub enum Reply {
    /// The peer's notice, which is empty before its first.
    Notice(Vec<u8>),
    /// Why it will never answer, as in "whose process has ended".
    Gone(String),
}

impl Cluster {
    /// Replaces this rank's notice.
    pub fn post_notice(&self, notice: Vec<u8>) {
        *self.home.notice.lock().unwrap_or_else(PoisonError::into_inner) = notice;
    }

    /// Starts to ask `peer` for its notice.
    pub fn enquire(&self, peer: usize) -> Result<Enquiry> {
        let home = &*self.home;
        let label = postcard::to_stdvec(&Label { rank: home.rank, nth: Label::ENQUIRY }).expect("it is plain data");
        let (contact, is_local) =
            (&home.directory.cards()[peer].contact, home.directory.route(home.rank, peer) == Route::Shared);
        let call = oxccl_net::Enquiry::new(contact, home.key, &label, is_local, &home.settings)?;
        Ok(Enquiry { peer, call })
    }

    /// Does what it can without waiting. An error is this rank's own.
    pub fn advance(&self, enquiry: &mut Enquiry) -> Result<Option<Reply>> {
        // A silence that the links have sat through need not be waited for a second time.
        let was_silent = || self.try_mesh().is_some_and(|mesh| mesh.has_gone_silent(enquiry.peer));
        let fate = match enquiry.call.advance() {
            Ok(Some(notice)) => return Ok(Some(Reply::Notice(notice))),
            Ok(None) if enquiry.call.unconnected_for() >= Some(SECOND_CHANCE) && was_silent() => Fate::Silent,
            Ok(None) => return Ok(None),
            // Only a port that is closed is proof.
            Err(cause) if cause.breach() == Some(Breach::Closed) => {
                *enquiry = self.enquire(enquiry.peer)?;
                return Ok(None);
            }
            Err(cause) if cause.breach() == Some(Breach::Silent) => Fate::Silent,
            Err(cause) if cause.breach() == Some(Breach::Unreachable) && was_silent() => Fate::Silent,
            Err(cause) if cause.breach() == Some(Breach::Unreachable) => Fate::Unreachable(cause.to_string()),
            Err(cause) if cause.kind() == ErrorKind::Remote => Fate::Vanished,
            Err(cause) => return Err(cause),
        };
        Ok(Some(Reply::Gone(fate.to_string())))
    }
}

impl AsRef<oxccl_net::Enquiry> for Enquiry {
    fn as_ref(&self) -> &oxccl_net::Enquiry {
        &self.call
    }
}
