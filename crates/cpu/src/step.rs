//! The step that all collectives are made of.

use std::sync::atomic::Ordering;

use oxccl_core::{Call, Result, Signature};
use oxccl_node::sync::ptr;
use oxccl_node::{Pace, block_on};

use crate::{HostEngine, prefetch};

impl HostEngine {
    /// Publishes what this rank wrote for the current step, and waits until all peers have done so for the same call.
    #[inline]
    pub(crate) fn finish_step(&mut self, call: &Call, pace: Pace<'_>) -> impl Future<Output = Result<()>> {
        self.post(call);
        self.await_posts(call, pace)
    }

    /// The first half of [`Self::finish_step`]. Work that peers do not wait for can go between the halves.
    #[inline(always)]
    pub(crate) fn post(&self, call: &Call) {
        let (mailbox, signature) = (self.area.mailbox(self.roster.rank(), self.step), Signature::of(call));
        // SAFETY: peers have finished with this mailbox (see `area`), and do not read it until the store below.
        unsafe { ptr::write(mailbox.signature.get(), signature) };
        // Release: pairs with the acquire load in the peers' `has_posted`.
        mailbox.step.store(self.step, Ordering::Release);
    }

    /// The second half of [`Self::finish_step`].
    #[inline]
    pub(crate) async fn await_posts(&mut self, call: &Call, pace: Pace<'_>) -> Result<()> {
        let (roster, label) = (&self.roster, || Signature::of(call).label(self.calls));
        roster.meet(roster.peers(), self.area.bell(), pace, self.has_posted(), label).await?;
        self.end_step(Signature::of(call))
    }

    /// [`Self::await_posts`], for a call of one step that has the thread to itself. It counts and notes the call, which
    /// costs nothing while the flags are on their way. A peer shares `expected` bytes with this rank.
    #[inline(always)]
    pub(crate) fn finish_only_step(&mut self, call: &Call, expected: usize) -> Result<()> {
        self.calls += 1;
        self.lookout.collective(call, false);
        let (signature, has_posted) = (Signature::of(call), self.has_posted());
        let lines = self.area.lines_beside_flag(self.roster.rank() ^ 1, self.step, expected);
        let look = move |peer| {
            lines.clone().for_each(prefetch::to_read);
            has_posted(peer)
        };
        self.tuning.pause_before_polling();
        if self.roster.meets_soon(self.area.bell(), Pace::Block, look)? {
            return self.end_step(signature);
        }
        self.block_on_posts(call)
    }

    #[inline(never)]
    fn block_on_posts(&mut self, call: &Call) -> Result<()> {
        block_on(self.await_posts(call, Pace::Block))
    }

    #[inline(always)]
    fn has_posted(&self) -> impl Fn(usize) -> bool {
        let (area, step) = (&self.area, self.step);
        // Acquire: pairs with the release store in the peer's `post`.
        move |peer| area.mailbox(peer, step).step.load(Ordering::Acquire) == step
    }

    /// All peers have posted.
    #[inline(always)]
    fn end_step(&mut self, signature: Signature) -> Result<()> {
        let roster = &self.roster;
        prefetch::to_write(std::ptr::from_ref(self.area.mailbox(roster.rank(), self.step + 1)).cast());
        for peer in roster.peers() {
            // SAFETY: the peer wrote it before its post, and writes it next after our next post.
            let theirs = unsafe { ptr::read(self.area.mailbox(peer, self.step).signature.get()) };
            if theirs != signature {
                return Err(roster.fail(Signature::mismatch(self.calls, (roster.rank(), signature), (peer, theirs))));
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
