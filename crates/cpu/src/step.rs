//! The step that all collectives are made of.

use std::mem;
use std::sync::atomic::Ordering;

use oxccl_core::{Call, Result, Signature};
use oxccl_node::Pace;
use oxccl_node::sync::ptr;

use crate::HostEngine;
use crate::copy::claim_line;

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
        self.note(call);
        let (roster, label) = (&self.roster, || Signature::of(call).label(self.calls));
        roster.meet(roster.peers(), self.area.bell(), pace, self.has_posted(), label).await?;
        self.end_step(call)
    }

    /// [`Self::await_posts`], if a short spin is enough. Returns whether it was; if not, that must follow. Small calls
    /// try this first, since starting a future takes them a tenth of their time.
    #[inline(always)]
    pub(crate) fn posts_come_soon(&mut self, call: &Call, pace: Pace<'_>) -> Result<bool> {
        self.note(call);
        self.tuning.pause_before_polling();
        if self.roster.meets_soon(self.area.bell(), pace, self.has_posted())? {
            return self.end_step(call).map(|()| true);
        }
        Ok(false)
    }

    #[inline(always)]
    fn note(&mut self, call: &Call) {
        if mem::take(&mut self.is_unnoted) {
            self.lookout.collective(call, false);
        }
    }

    #[inline(always)]
    fn has_posted(&self) -> impl Fn(usize) -> bool {
        let (area, step) = (&self.area, self.step);
        // Acquire: pairs with the release store in the peer's `post`.
        move |peer| area.mailbox(peer, step).step.load(Ordering::Acquire) == step
    }

    /// All peers have posted.
    #[inline(always)]
    fn end_step(&mut self, call: &Call) -> Result<()> {
        let (roster, signature) = (&self.roster, Signature::of(call));
        claim_line(std::ptr::from_ref(self.area.mailbox(roster.rank(), self.step + 1)).cast());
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
