//! The step that all collectives are made of.

use std::mem;
use std::sync::atomic::Ordering;

use oxccl_core::{Call, Result, Signature};
use oxccl_node::Pace;
use oxccl_node::sync::ptr;

use crate::HostEngine;

impl HostEngine {
    /// Publishes what this rank wrote for the current step, and waits until all peers have done so for the same call.
    #[inline]
    pub(crate) fn finish_step(&mut self, call: &Call, pace: Pace<'_>) -> impl Future<Output = Result<()>> {
        self.post(call);
        self.await_posts(call, pace)
    }

    /// The first half of [`Self::finish_step`]. Work that peers do not wait for can go between the halves.
    #[inline]
    pub(crate) fn post(&self, call: &Call) {
        let (mailbox, signature) = (self.area.mailbox(self.roster.rank(), self.step), Signature::of(call));
        // SAFETY: peers have finished with this mailbox (see `area`), and do not read it until the store below.
        unsafe { ptr::write(mailbox.signature.get(), signature) };
        // Release: pairs with the acquire load in the peers' `await_posts`.
        mailbox.step.store(self.step, Ordering::Release);
    }

    /// The second half of [`Self::finish_step`].
    #[inline]
    pub(crate) async fn await_posts(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        if mem::take(&mut self.is_unnoted) {
            self.lookout.collective(call, false);
        }
        let Self { area, roster, step, calls, .. } = &*self;
        let posted = |peer| area.mailbox(peer, *step).step.load(Ordering::Acquire) == *step;
        roster.meet(roster.peers(), area.bell(), pace, posted, || Signature::of(call).label(*calls)).await?;
        let signature = Signature::of(call);
        for peer in roster.peers() {
            // SAFETY: the peer wrote it before its post, and writes it next after our next post.
            let theirs = unsafe { ptr::read(area.mailbox(peer, *step).signature.get()) };
            if theirs != signature {
                return Err(roster.fail(Signature::mismatch(*calls, (roster.rank(), signature), (peer, theirs))));
            }
        }
        self.step += 1;
        Ok(())
    }

    /// A step in which every rank's `value`, which must be plain bits, goes to its entry of `table`.
    pub(crate) async fn exchange<T: Copy>(
        &mut self,
        call: &Call,
        value: T,
        pace: Pace<'_>,
        table: impl Fn(&mut Self) -> &mut [T],
    ) -> Result<()> {
        let step = self.step;
        let entry = |engine: &Self, rank| engine.area.payload(rank, step, size_of::<T>()).cast::<T>();
        // SAFETY: the payload is ours this step.
        unsafe { ptr::write_unaligned(entry(self, self.roster.rank()), value) };
        self.finish_step(call, pace).await?;
        for rank in 0..self.roster.size() {
            // SAFETY: every rank has posted one for an equal call.
            table(self)[rank] = unsafe { ptr::read_unaligned(entry(self, rank)) };
        }
        Ok(())
    }
}
