//! An exchange among ranks on CPUs.

mod arithmetic;
mod post;
mod routing;

use std::{ptr, slice};

use oxccl::Communicator;
use oxccl_core::{DataType, Error, ErrorKind, Result};
use oxccl_cpu::Copier;

use self::arithmetic::Arithmetic;
use self::post::Post;
use self::routing::{Arrived, Sent};
use super::fault::{self, explain};
use super::layout::{DROPPED, Entry, Header, IS_FP8, Layout, MAX_TOPK, Origin, Share};
use super::{Arrivals, Combine, Dispatch};

pub struct OnCpu {
    layout: Layout,
    arithmetic: Arithmetic,
    post: Post,
    /// Of the dispatch that is being received: every rank's header, and the first row of each local expert and rank.
    headers: Vec<Header>,
    runs: Vec<usize>,
}

impl OnCpu {
    /// Every rank calls this.
    pub fn open(comm: &Communicator, layout: Layout, dtype: DataType) -> Result<Self> {
        let (arithmetic, post) = (Arithmetic::new(dtype, layout.hidden as usize), Post::open(comm, layout)?);
        Ok(Self { layout, arithmetic, post, headers: Vec::new(), runs: Vec::new() })
    }

    pub fn close(&self, comm: &Communicator, is_idle: bool) -> Result<()> {
        self.post.close(comm, is_idle)
    }

    /// # Safety
    /// As for `Exchange::send_dispatch`, and the call is validated.
    pub unsafe fn send_dispatch(&mut self, comm: &Communicator, call: &Dispatch) -> Result<()> {
        let (layout, form, topk) = (&self.layout, call.form(), self.layout.topk as usize);
        // SAFETY: the caller's promise.
        let sent = unsafe {
            if !call.reuses_routing {
                let ids = slice_at(call.ids, call.tokens * topk);
                routing::write(layout, call.routing, ids, self.post.number() + 1).map_err(refusal)?;
            }
            Sent::read(layout, call.routing, call.tokens, form).map_err(refusal)?
        };
        self.post.begin();
        let token_bytes = layout.token_bytes(form);
        for peer in self.post.turns() {
            let experts = layout.first_expert_of(peer)..layout.first_expert_of(peer + 1);
            let (position, tokens) = (sent.starts[experts.start], sent.tokens[peer]);
            let entries = sent.starts[experts.end] - position;
            let first_token = layout.tokens_after(entries as usize);
            let at = (layout.body + u64::from(layout.rank) * layout.message_bytes) as usize;
            let fill = |message: *mut u8| {
                // SAFETY: a routing's numbers lie within the message, and the rest is the caller's promise.
                unsafe {
                    for expert in experts.clone() {
                        let count = sent.starts[expert + 1] - sent.starts[expert];
                        message.cast::<u32>().add(expert - experts.start).write(count);
                    }
                    let ours = sent.slots.iter().enumerate().filter(|it| experts.contains(&(it.1.expert as usize)));
                    for (index, slot) in ours {
                        let value = if call.carries.values() { call.values.add(index).read() } else { 0.0 };
                        let expert = slot.expert - experts.start as u32;
                        let nth = (sent.starts[slot.expert as usize] + slot.nth - position) as usize;
                        let entry = Entry { expert, nth: slot.nth, place: slot.place, value };
                        message.add(layout.entries as usize).cast::<Entry>().add(nth).write(entry);
                        if slot.leads != 0 && call.carries.rows() {
                            let to = message.add(first_token + slot.place as usize * token_bytes);
                            pack(self.arithmetic, layout, (call, index / topk), to);
                        }
                    }
                }
            };
            let header = Header { number: 0, routing: sent.number, form, entries, position, tokens };
            let bytes = if entries == 0 { 0 } else { first_token + tokens as usize * token_bytes };
            self.post.send(comm, peer, header, &[(at, bytes, &fill)])?;
        }
        Ok(())
    }

    /// # Safety
    /// As for `Exchange::count_rows`. `offsets` may be null.
    pub unsafe fn await_dispatch(&mut self, comm: &Communicator, call: &Dispatch, offsets: *mut i32) -> Result<()> {
        let layout = self.layout;
        let (rank, size, experts) = (layout.rank as usize, layout.ranks as usize, layout.local_experts as usize);
        let most_entries = u64::from(layout.max_tokens * layout.topk);
        self.headers = self.post.receive(comm, |header| usize::from(header.entries > 0))?;
        self.runs.clear();
        self.runs.resize(experts * size + 1, 0);
        for (peer, header) in self.headers.iter().enumerate().filter(|(_, header)| header.entries > 0) {
            // SAFETY: a message starts with that many counts.
            let counts = unsafe { slice::from_raw_parts(self.message(peer).cast::<u32>(), experts) };
            counts.iter().enumerate().for_each(|(expert, &count)| self.runs[expert * size + peer + 1] = count as usize);
            let counted: usize = self.runs[peer + 1..].iter().step_by(size).sum();
            let fits = u64::from(header.position) + u64::from(header.entries) <= most_entries;
            if counted != header.entries as usize || !fits || header.tokens > layout.max_tokens {
                return Err(explain(rank, [fault::GARBLED, peer as u64, 0, 0]));
            }
        }
        (1..self.runs.len()).for_each(|run| self.runs[run] += self.runs[run - 1]);
        let rows = self.runs[experts * size] as u64;
        if rows > layout.max_rows.into() {
            return Err(explain(rank, [fault::OVER_MAX_ROWS, rows, layout.max_rows.into(), 0]));
        }
        // SAFETY: the caller's promise.
        unsafe {
            if !call.reuses_routing {
                routing::write_shares(&layout, call.routing, &self.headers);
            }
            self.write_offsets(offsets);
        }
        Ok(())
    }

    /// # Safety
    /// As for `Exchange::receive_dispatch`. The arrivals are validated, and the dispatch has been awaited.
    pub unsafe fn deliver(&mut self, call: &Dispatch, arrivals: &Arrivals) -> Result<()> {
        let (layout, form) = (&self.layout, call.form());
        let (rank, size, hidden) = (layout.rank as usize, layout.ranks as usize, layout.hidden as usize);
        let (rows, groups) = (self.runs[self.runs.len() - 1], layout.groups as usize);
        if rows > arrivals.capacity {
            return Err(explain(rank, [fault::OVER_CAPACITY, rows as u64, arrivals.capacity as u64, 0]));
        }
        let all =
            self.headers.iter().enumerate().flat_map(|(peer, it)| (0..it.entries).map(move |nth| (peer, it, nth)));
        for (index, (peer, header, nth)) in all.enumerate() {
            let message = self.message(peer);
            // SAFETY: the header has been checked.
            let entry = unsafe { message.add(layout.entries as usize).cast::<Entry>().add(nth as usize).read() };
            let run = self.runs.get(entry.expert as usize * size + peer..).and_then(<[_]>::first_chunk);
            let row = run.and_then(|&[start, end]| (start..end).nth(entry.nth as usize));
            let Some(row) = row.filter(|_| entry.place < header.tokens) else {
                return Err(explain(rank, [fault::GARBLED, peer as u64, 0, 0]));
            };
            // SAFETY: the token lies within the message, the row within the capacity, and the index within the routing.
            unsafe {
                if !call.reuses_routing {
                    let origins = call.routing.add(layout.origins as usize).cast::<Origin>();
                    origins.add(index).write(Origin { row: row as u32, rank: peer as u32 });
                }
                if call.carries.values() {
                    arrivals.values.add(row).write(entry.value);
                }
                let first_token = layout.tokens_after(header.entries as usize);
                let token = message.add(first_token + entry.place as usize * layout.token_bytes(form));
                match (call.carries.rows(), form & IS_FP8 != 0, arrivals.scales.is_null()) {
                    (false, ..) => {}
                    (_, false, _) => Copier::Vectors.copy(token, arrivals.rows.add(2 * row * hidden), 2 * hidden),
                    (_, true, true) => self.arithmetic.widen(token, arrivals.rows.add(2 * row * hidden)),
                    (_, true, false) => {
                        Copier::Vectors.copy(token, arrivals.rows.add(row * hidden), hidden);
                        ptr::copy_nonoverlapping(token.add(hidden).cast(), arrivals.scales.add(row * groups), groups);
                    }
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.write_offsets(arrivals.offsets) };
        Ok(())
    }

    /// # Safety
    /// As for `Exchange::send_combine`, and the call is validated.
    pub unsafe fn send_combine(&mut self, comm: &Communicator, call: &Combine) -> Result<()> {
        let (layout, form, row_bytes) = (&self.layout, call.form(), self.layout.row_bytes());
        // SAFETY: the caller's promise.
        let sent = unsafe { Sent::read(layout, call.routing, call.tokens, form).map_err(refusal)? };
        // SAFETY: the same, and the mark shows that it is a routing.
        let Arrived { shares, origins } = unsafe { Arrived::read(layout, call.routing) };
        if origins.len() > call.rows_held() {
            let facts = [fault::FEW_ROWS, origins.len() as u64, call.rows_held() as u64, 0];
            return Err(refusal(explain(layout.rank as usize, facts)));
        }
        self.post.begin();
        for peer in self.post.turns() {
            let Share { first, position } = shares[peer];
            // This rank's own are read where they are.
            let end = if peer == layout.rank as usize { first } else { shares[peer + 1].first };
            let theirs = &origins[first as usize..end as usize];
            let part = |start: u64, from: *const u8, width: usize, is_carried: bool| {
                let fill = move |to: *mut u8| {
                    for (nth, origin) in theirs.iter().enumerate() {
                        // SAFETY: the row is one that arrived, and the part has room for all of the peer's.
                        unsafe {
                            Copier::Vectors.copy(from.add(origin.row as usize * width), to.add(nth * width), width)
                        };
                    }
                };
                (start as usize + position as usize * width, if is_carried { theirs.len() * width } else { 0 }, fill)
            };
            let rows = part(layout.body, call.rows, row_bytes, call.carries.rows());
            let values = part(layout.values, call.row_values.cast(), size_of::<f32>(), call.carries.values());
            let header = Header { routing: sent.number, form, entries: theirs.len() as u32, ..Header::default() };
            self.post.send(comm, peer, header, &[(rows.0, rows.1, &rows.2), (values.0, values.1, &values.2)])?;
        }
        Ok(())
    }

    /// # Safety
    /// As for `Exchange::receive_combine`, and the call has been sent.
    pub unsafe fn receive_combine(&mut self, comm: &Communicator, call: &Combine) -> Result<()> {
        let (layout, topk, row_bytes) = (&self.layout, self.layout.topk as usize, self.layout.row_bytes());
        let parts = usize::from(call.carries.rows()) + usize::from(call.carries.values());
        self.post.receive(comm, |header| if header.entries > 0 { parts } else { 0 })?;
        // SAFETY: the caller's promise.
        let (sent, arrived) = unsafe {
            (Sent::read(layout, call.routing, call.tokens, call.form())?, Arrived::read(layout, call.routing))
        };
        let (half, own) = (self.post.own_half(), arrived.shares[layout.rank as usize]);
        for (token, slots) in sent.slots.chunks(topk).enumerate() {
            let (mut terms, mut count) = ([(ptr::null(), 0.0); MAX_TOPK], 0);
            for (index, slot) in (token * topk..).zip(slots) {
                let (mut row, mut value) = (ptr::null(), ptr::null::<f32>());
                if slot.expert != DROPPED {
                    let position = sent.starts[slot.expert as usize] + slot.nth;
                    let (rows, values, nth) = match layout.owner(slot.expert as usize) == layout.rank as usize {
                        true => (
                            call.rows,
                            call.row_values,
                            arrived.origins[(own.first + position - own.position) as usize].row,
                        ),
                        false => (
                            half.wrapping_add(layout.body as usize),
                            half.wrapping_add(layout.values as usize).cast(),
                            position,
                        ),
                    };
                    (row, value) = (rows.wrapping_add(nth as usize * row_bytes), values.wrapping_add(nth as usize));
                }
                // SAFETY: the caller's promise, and a routing's positions and rows lie within their buffers.
                unsafe {
                    if call.carries.values() {
                        call.values.add(index).write(if slot.expert == DROPPED { 0.0 } else { value.read() });
                    }
                    if slot.expert != DROPPED {
                        terms[count] = (row, if call.weights.is_null() { 1.0 } else { call.weights.add(index).read() });
                        count += 1;
                    }
                }
            }
            if call.carries.rows() {
                // SAFETY: as above.
                unsafe { self.arithmetic.sum(&terms[..count], call.output.add(token * row_bytes)) };
            }
        }
        Ok(())
    }

    fn message(&self, peer: usize) -> *const u8 {
        self.post.own_half().wrapping_add((self.layout.body + peer as u64 * self.layout.message_bytes) as usize)
    }

    /// # Safety
    /// `offsets` is null, or has room for them.
    unsafe fn write_offsets(&self, offsets: *mut i32) {
        let all = self.runs.iter().step_by(self.layout.ranks as usize).enumerate().filter(|_| !offsets.is_null());
        // SAFETY: the caller's promise.
        all.for_each(|(expert, &row)| unsafe { offsets.add(expert).write(row as i32) });
    }
}

/// Writes a token as it travels.
///
/// # Safety
/// The call has that token, and `to` has room for it.
unsafe fn pack(arithmetic: Arithmetic, layout: &Layout, (call, token): (&Dispatch, usize), to: *mut u8) {
    let (hidden, groups) = (layout.hidden as usize, layout.groups as usize);
    // SAFETY: the caller's promise.
    unsafe {
        match (call.fp8, call.input_scales.is_null()) {
            (false, _) => Copier::Vectors.copy(call.input.add(2 * token * hidden), to, 2 * hidden),
            (true, true) => arithmetic.quantize(call.input.add(2 * token * hidden), to),
            (true, false) => {
                Copier::Vectors.copy(call.input.add(token * hidden), to, hidden);
                ptr::copy_nonoverlapping(call.input_scales.add(token * groups), to.add(hidden).cast(), groups);
            }
        }
    }
}

/// The host finds some faults before anything has happened.
fn refusal(error: Error) -> Error {
    Error::new(ErrorKind::InvalidArgument, error.message())
}

/// # Safety
/// As for [`slice::from_raw_parts`], but that an empty one may be anywhere.
unsafe fn slice_at<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, len) } }
}
