//! The all-reduce with RMSNorm: a two-shot whose gather normalises.
//!
//! A round is a stretch of the buffer, with one piece for each rank, and three rounds are in flight:
//!
//! 1. *Scatter,* as in the two-shot. Inputs in symmetric windows need none.
//! 2. *Combine:* a rank adds up its piece and that of the residual, into a slot.
//! 3. *Gather:* every rank normalises the tokens straight from the slots, while it fetches the next. It does its own
//!    piece a step earlier, in place of waiting. A token that spans pieces is first put together in the output.
//!
//! So the same bytes cross between cores as in an all-reduce, and each rank reads 1/n of the residual.

use std::ops::Range;
use std::ptr;

use oxccl_core::{Call, Norm, Result};
use oxccl_node::{Bell, Pace};
use oxccl_reduce::Token;

use crate::HostEngine;
use crate::direct::Buffers;
use crate::tuning::CACHE_LINE;

#[derive(Clone, Copy)]
struct Round<'a> {
    call: &'a Call,
    /// Every rank's input, if they are read where they are.
    inputs: Option<&'a Buffers>,
    token_bytes: usize,
    start: usize,
    piece: usize,
    /// The step whose slots it keeps.
    step: u64,
}

impl Round<'_> {
    /// The bytes of the caller's buffers that are `owner`'s piece.
    fn span(self, owner: usize) -> Range<usize> {
        let at = |owner: usize| (self.start + owner * self.piece).min(self.call.bytes());
        at(owner)..at(owner + 1)
    }

    /// Those of `span` that are whole tokens.
    fn whole_tokens(self, span: &Range<usize>) -> Range<usize> {
        let start = span.start.next_multiple_of(self.token_bytes).min(span.end);
        start..(span.end - span.end % self.token_bytes).max(start)
    }
}

impl HostEngine {
    /// `inputs` are every rank's, if they are to be read where they are.
    ///
    /// # Safety
    /// As for [`Self::run`]. `norm` is the call's, and `inputs` are those of an equal call on every rank.
    pub(crate) async unsafe fn rmsnorm(
        &mut self,
        (call, norm): (&Call, &Norm),
        inputs: Option<&Buffers>,
        pace: Pace<'_>,
    ) -> Result<()> {
        let (rank, size, token_bytes) = (self.roster.rank(), self.roster.size(), norm.hidden * call.dtype.size());
        let piece = match (call.bytes().div_ceil(size).next_multiple_of(CACHE_LINE), self.tuning.piece) {
            (share, most) if share <= most || most < token_bytes => share.min(most),
            (_, most) => most - most % token_bytes,
        };
        let (rounds, first_step) = (call.bytes().div_ceil(size * piece), self.step);
        let round = |tick: usize, lag: usize| {
            let index = tick.checked_sub(lag).filter(|&index| index < rounds)?;
            let (start, step) = (index * size * piece, first_step + index as u64);
            Some(Round { call, inputs, token_bytes, start, piece, step })
        };
        let lag = usize::from(inputs.is_none());
        for tick in 0..=rounds + lag {
            // SAFETY: each stage of a round comes a finished step after the one before, on every rank.
            unsafe {
                if let Some(round) = round(tick, lag + 1) {
                    self.roster.peers().after(rank).for_each(|owner| self.normalize_piece(round, owner));
                    self.normalize_across_pieces(round);
                }
                if let Some(round) = round(tick, lag) {
                    self.add_piece(round);
                }
                if let Some(round) = round(tick, 0).filter(|_| inputs.is_none()) {
                    self.scatter_pieces(round);
                }
                if tick == rounds + lag {
                    break;
                }
                if inputs.is_some() {
                    self.check_departures(call)?;
                }
                self.post(call);
                if let Some(round) = round(tick, lag) {
                    Bell::ring([self.area.bell()]);
                    self.normalize_piece(round, rank);
                }
            }
            self.await_posts(call, pace).await?;
        }
        Ok(())
    }

    /// Where `source` puts its input for `owner`'s piece.
    fn staged(&self, round: Round<'_>, source: usize, owner: usize) -> *mut u8 {
        self.area.slot(source, round.step).wrapping_add(owner * round.piece.next_multiple_of(CACHE_LINE))
    }

    /// Where `owner` leaves its sum: over an input whose lines it has just fetched anyway, if there is one.
    fn sum(&self, round: Round<'_>, owner: usize) -> *mut u8 {
        self.staged(round, (owner + usize::from(round.inputs.is_none())) % self.roster.size(), owner)
    }

    /// # Safety
    /// As for [`Self::rmsnorm`], and the current step is the round's.
    unsafe fn scatter_pieces(&self, round: Round<'_>) {
        for owner in self.roster.peers() {
            let (span, staged) = (round.span(owner), self.staged(round, self.roster.rank(), owner));
            // SAFETY: the span lies within the input, and the tuning fits one piece a rank in a slot.
            unsafe { self.tuning.copier.copy(round.call.send.add(span.start), staged, span.len()) };
        }
    }

    /// # Safety
    /// As for [`Self::rmsnorm`], and all ranks have scattered the round.
    unsafe fn add_piece(&mut self, round: Round<'_>) {
        let (rank, call) = (self.roster.rank(), round.call);
        let span = round.span(rank);
        for source in 0..self.roster.size() {
            self.inputs[source] = match round.inputs {
                _ if source == rank => call.send.wrapping_add(span.start),
                Some(inputs) => inputs[source].wrapping_add(span.start),
                None => self.staged(round, source, rank),
            };
        }
        let residual = if call.bias.is_null() { call.bias } else { call.bias.wrapping_add(span.start) };
        let count = span.len() / call.dtype.size();
        // SAFETY: until our post only we touch our piece of each slot, and no rank writes that of its input.
        unsafe { self.reducer.add(call.dtype, &self.inputs, residual, self.sum(round, rank), count) };
    }

    /// Normalises the tokens that lie within `owner`'s piece, and copies the rest of it to the call's `recv`.
    ///
    /// # Safety
    /// As for [`Self::rmsnorm`], and the owner has added the piece.
    unsafe fn normalize_piece(&self, round: Round<'_>, owner: usize) {
        let (Round { call, token_bytes, .. }, span) = (round, round.span(owner));
        let (whole, origin) = (round.whole_tokens(&span), self.sum(round, owner).wrapping_sub(span.start));
        for part in [span.start..whole.start, whole.end..span.end] {
            let (from, to) = (origin.wrapping_add(part.start), call.recv.wrapping_add(part.start));
            // SAFETY: nobody writes the sum until the round's slots come round, and the part lies within the output.
            unsafe { self.tuning.copier.copy(from, to, part.len()) };
        }
        // What the next stages will want of this owner's pieces comes from memory meanwhile.
        let (is_own, stride) = (owner == self.roster.rank(), self.roster.size() * round.piece);
        let later =
            |buffer: *const u8, at: usize| if at < call.bytes() { buffer.wrapping_add(at) } else { ptr::null() };
        for start in whole.clone().step_by(token_bytes) {
            let (sum, next) = (origin.wrapping_add(start), start + token_bytes);
            let ahead = [
                if next < whole.end { origin.wrapping_add(next).cast_const() } else { ptr::null() },
                later(call.send, start + if is_own || round.inputs.is_some() { stride } else { 2 * stride }),
                later(if is_own && !call.bias.is_null() { call.bias } else { call.recv }, start + stride),
            ];
            // SAFETY: as above.
            unsafe { self.reducer.normalize(call, Token { index: start / token_bytes, sum, ahead }) };
        }
    }

    /// Normalises the tokens that end in one of the round's pieces and began in an earlier one.
    ///
    /// # Safety
    /// As for [`Self::rmsnorm`], and all pieces up to the round's last have been through [`Self::normalize_piece`].
    unsafe fn normalize_across_pieces(&self, round: Round<'_>) {
        for span in (0..self.roster.size()).map(|owner| round.span(owner)) {
            let index = span.start / round.token_bytes;
            let start = index * round.token_bytes;
            if start < span.start && start + round.token_bytes <= span.end {
                let token = Token { index, sum: round.call.recv.wrapping_add(start), ahead: [ptr::null(); 3] };
                // SAFETY: the caller's promise.
                unsafe { self.reducer.normalize(round.call, token) };
            }
        }
    }
}
