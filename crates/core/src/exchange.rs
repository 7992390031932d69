//! What a back end needs of the bootstrap.

use std::os::fd::OwnedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// Slow, simple collectives for setting a communicator up. Every rank makes the same calls in the same order.
pub trait Exchange {
    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Gives every rank every rank's bytes, in rank order, and the file that one of them may have offered.
    fn exchange(&mut self, bytes: Vec<u8>, file: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)>;

    /// Gives every rank every rank's value, in rank order.
    fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        let garbled = |cause| crate::error!(Internal, "a set-up message is garbled: {cause}");
        let (all, _) = self.exchange(postcard::to_stdvec(value).map_err(garbled)?, None)?;
        all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(garbled)).collect()
    }

    /// Gives every rank the file that exactly one rank passes.
    fn share_file(&mut self, file: Option<OwnedFd>) -> Result<OwnedFd> {
        self.exchange(Vec::new(), file)?.1.ok_or_else(|| crate::error!(Internal, "no rank offered a file"))
    }

    /// Returns once every rank has come this far.
    fn barrier(&mut self) -> Result<()> {
        self.exchange(Vec::new(), None).map(drop)
    }
}
