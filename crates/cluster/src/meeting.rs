//! The slow collectives with which ranks change a communicator.

use std::os::fd::OwnedFd;

use oxccl_core::{Call, Collective, DataType, Exchange, Result, Signature, ensure};
use oxccl_net::Watch;
use oxccl_node::{Pace, block_on};

use crate::Cluster;

/// Of one rank's part.
const MAX_BYTES: usize = 1 << 20;

impl Cluster {
    /// Runs `business`, whose waits `watch` can end, and whose errors name `purpose`.
    pub fn meet<T>(&self, purpose: &'static str, watch: Watch, business: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.mesh()?.meeting = Some((purpose, watch));
        let outcome = business(self);
        self.mesh()?.meeting = None;
        outcome
    }

    /// Fails if one of `ranks` is known to be gone. It does not wait for a call that is under way.
    pub fn check_presence(&self, ranks: &[usize], purpose: &str) -> Result<()> {
        let Some(mut mesh) = (!ranks.is_empty()).then(|| self.try_mesh()).flatten() else { return Ok(()) };
        // Only a link is sure to tell.
        ranks.iter().try_for_each(|&rank| mesh.link(rank).map(drop))?;
        mesh.loss_among(ranks).map_or(Ok(()), |loss| Err(loss.error(purpose, self.home.rank, false)))
    }

    fn gather_bytes(&self, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = vec![0; own.len() * self.size()];
        let call = Call::new(Collective::AllGather, own.as_ptr(), all.as_mut_ptr(), own.len(), DataType::U8);
        let signature = Signature::meeting(self.mesh()?.meeting.as_ref().map_or("", |(purpose, _)| purpose));
        // SAFETY: the buffers have the call's sizes, and are ours.
        block_on(unsafe { self.run_as(&call, signature, Pace::Block) }).map(|()| all)
    }
}

/// Each exchange takes its turn among the collectives, so no call may be queued.
impl Exchange for &Cluster {
    fn rank(&self) -> usize {
        self.home.rank
    }

    fn size(&self) -> usize {
        self.home.directory.topology().ranks()
    }

    fn exchange(&mut self, mut bytes: Vec<u8>, file: Option<OwnedFd>) -> Result<(Vec<Vec<u8>>, Option<OwnedFd>)> {
        ensure!(file.is_none(), Internal, "a file cannot be passed to other hosts");
        let lens = self.gather_bytes(&(bytes.len() as u32).to_le_bytes())?;
        let lens = Vec::from_iter(lens.as_chunks().0.iter().map(|len| u32::from_le_bytes(*len) as usize));
        let longest = lens.iter().copied().max().unwrap_or(0);
        ensure!(longest <= MAX_BYTES, Internal, "a rank has {longest} bytes to say in a meeting");
        bytes.resize(longest, 0);
        let all = if longest == 0 { Vec::new() } else { self.gather_bytes(&bytes)? };
        Ok((lens.iter().enumerate().map(|(rank, &len)| all[rank * longest..][..len].to_vec()).collect(), None))
    }
}
