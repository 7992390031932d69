//! One lane of a collective, which runs the program once for each of its rounds.

use std::ptr;

use oxccl_core::{Call, Result};
use oxccl_plan::{Arithmetic, Buffer, Cells, Plan, Span};
use oxccl_reduce::{Finish, Operand, Reducer};
use oxccl_transport::{Key, Memory};

use super::program::{Message, Op, Program};
use crate::keys::CallKeys;
use crate::mesh::Mesh;
use crate::transfer::as_slice;

/// What the lanes of one piece share.
pub struct Context<'a> {
    pub plan: Plan<'a>,
    pub program: &'a Program,
    pub call: &'a Call,
    pub keys: CallKeys,
    pub first_round: u64,
    pub scale: Option<[u8; 8]>,
    pub scratch: *mut u8,
    /// What an average is divided by, and the power of two by which it was scaled down.
    pub average: (usize, i8),
    pub reducer: Reducer,
}

#[derive(Default)]
pub struct Lane {
    index: usize,
    round: usize,
    /// The next op.
    next: usize,
    /// The round's puts whose sources may not be reusable yet.
    puts: Vec<OpenPut>,
    operands: Vec<Operand>,
}

// SAFETY: the pointers in `operands` are only scratch within one reduction.
unsafe impl Send for Lane {}

struct OpenPut {
    peer: usize,
    key: Key,
    source: Memory,
    /// Holds the source, if that had to be gathered.
    _packed: Vec<u8>,
}

impl Lane {
    pub fn start(&mut self, index: usize) {
        (self.index, self.round, self.next) = (index, index, 0);
    }

    /// Goes as far as it can. Returns whether it has finished.
    ///
    /// # Safety
    /// The call's buffers are valid host memory until this lane has finished, or the mesh is closed.
    pub unsafe fn advance(&mut self, context: &Context, mesh: &mut Mesh) -> Result<bool> {
        let ops = &context.program.lanes[self.index % context.program.lanes.len()];
        while self.round < context.plan.rounds() {
            while let Some(op) = ops.get(self.next) {
                // SAFETY: the caller's promise.
                if !unsafe { self.step(op, context, mesh)? } {
                    return Ok(false);
                }
                self.next += 1;
            }
            if !self.has_sent(mesh, |_| true)? {
                return Ok(false);
            }
            (self.round, self.next) = (self.round + context.plan.choice().lanes, 0);
        }
        Ok(true)
    }

    /// False if it must wait.
    ///
    /// # Safety
    /// As for [`Self::advance`].
    unsafe fn step(&mut self, op: &Op, context: &Context, mesh: &mut Mesh) -> Result<bool> {
        let round = self.round;
        let key = |message: &Message| context.keys.message(context.first_round + round as u64, message.nth);
        if let Op::Offer(_, to) | Op::Copy { to, .. } | Op::Reduce { to, .. } = op
            && !self.has_sent(mesh, |source| context.runs(*to, round).any(|target| overlap(source, target)))?
        {
            return Ok(false);
        }
        // SAFETY: the caller's promise. The plan's verifier shows that nothing else uses these spans meanwhile, but for
        // this lane's puts, which were just waited for.
        let waits_for = unsafe {
            match op {
                Op::Offer(message, span) => {
                    let (link, target) = (mesh.link(message.peer)?, context.memory(*span, round));
                    // A note can outlast its channel.
                    match link.note_limit().or(link.mailbox.peek(key(message)).map(<[u8]>::len)) {
                        Some(limit) if context.program.is_eager && target.len <= limit => {
                            link.mailbox.expect(key(message), target)?;
                            None
                        }
                        Some(_) => {
                            link.offer(key(message), target);
                            None
                        }
                        None => Some(message.peer),
                    }
                }
                Op::Await(message) => Some(message.peer)
                    .filter(|_| !mesh.link(message.peer).is_ok_and(|link| link.mailbox.has_come(key(message)))),
                Op::Put(message, span) => {
                    (!self.put(message.peer, key(message), *span, context, mesh)?).then_some(message.peer)
                }
                Op::Copy { from, to } => {
                    for [from, to] in
                        context.in_step([*from, *to]).map(|spans| spans.map(|it| context.memory(it, round)))
                    {
                        if from != to && to.len > 0 {
                            ptr::copy(from.at(0), to.at(0), to.len);
                        }
                    }
                    None
                }
                Op::Reduce { inputs, to, arithmetic } => {
                    self.reduce(inputs, *to, *arithmetic, context);
                    None
                }
            }
        };
        waits_for.inspect(|&peer| mesh.await_peer(peer));
        Ok(waits_for.is_none())
    }

    /// False if the link is not open.
    ///
    /// # Safety
    /// As for [`Self::advance`].
    unsafe fn put(&mut self, peer: usize, key: Key, span: Span, context: &Context, mesh: &mut Mesh) -> Result<bool> {
        let link = mesh.link(peer)?;
        let Some(limit) = link.note_limit() else { return Ok(false) };
        let (mut source, mut packed) = (context.memory(span, self.round), Vec::new());
        if context.plan.is_scattered(span) {
            packed.reserve_exact(source.len * span.cells.count());
            // SAFETY: the caller's promise.
            context.runs(span, self.round).for_each(|run| packed.extend_from_slice(unsafe { as_slice(run) }));
            source = Memory::host(packed.as_ptr(), packed.len());
        }
        if context.program.is_eager && source.len <= limit {
            // SAFETY: the caller's promise.
            return Ok(link.note(key, &[unsafe { as_slice(source) }]));
        }
        // SAFETY: the caller's promise, and no step writes the source while it is among the puts.
        unsafe { link.put(key, source) };
        self.puts.push(OpenPut { peer, key, source, _packed: packed });
        Ok(true)
    }

    /// # Safety
    /// As for [`Self::advance`], and nothing else uses the spans meanwhile.
    unsafe fn reduce(&mut self, inputs: &[Span], to: Span, how: Arithmetic, context: &Context) {
        let (call, round) = (context.call, self.round);
        let is_wide = |span: Span| usize::from(span.width) != call.dtype.size();
        let (divisor, exponent) = if how.divide { context.average } else { (1, how.exponent) };
        let is_scattered = inputs.iter().chain([&to]).any(|&span| context.plan.is_scattered(span));
        for run in runs(to, is_scattered) {
            let operand =
                |&span: &Span| Operand { start: context.memory(run(span), round).at(0), is_wide: is_wide(span) };
            self.operands.clear();
            self.operands.extend(inputs.iter().map(operand));
            let (target, mut finish) =
                (context.memory(run(to), round), Finish { exponent, divisor, ..Finish::default() });
            finish.scale = context.scale.filter(|_| how.premultiply);
            if how.bias {
                let output = Span { buffer: Buffer::Output, width: call.dtype.size() as u8, ..run(to) };
                finish.bias = call.bias.wrapping_add(context.memory(output, round).address - call.recv.addr());
            }
            if target.len > 0 {
                let (kind, count) = ((call.dtype, call.op), target.len / usize::from(to.width));
                // SAFETY: the caller's promise. The target is an input of its own width, or apart from all.
                unsafe { context.reducer.reduce_mixed(kind, &self.operands, finish, target.at(0), is_wide(to), count) };
            }
        }
    }

    /// Whether the puts whose sources `matter` have all been read. If not, the mesh is told whom they wait for.
    fn has_sent(&mut self, mesh: &mut Mesh, matter: impl Fn(Memory) -> bool) -> Result<bool> {
        let (mut index, mut has_sent) = (0, true);
        while let Some(put) = self.puts.get(index) {
            if !mesh.link(put.peer)?.mailbox.sending.contains(&put.key) {
                self.puts.swap_remove(index);
                continue;
            }
            if matter(put.source) {
                mesh.await_peer(put.peer);
                has_sent = false;
            }
            index += 1;
        }
        Ok(has_sent)
    }
}

impl Context<'_> {
    /// Where `span` lies in `round`. It has one run, unless it is scattered.
    fn runs(&self, span: Span, round: usize) -> impl Iterator<Item = Memory> {
        let start = match span.buffer {
            Buffer::Input => self.call.send,
            Buffer::Output => self.call.recv,
            Buffer::Scratch(_) => self.scratch,
        };
        self.plan.bytes(span, round).map(move |range| Memory::host(start.wrapping_add(range.start), range.len()))
    }

    /// Its first run.
    fn memory(&self, span: Span, round: usize) -> Memory {
        self.runs(span, round).next().unwrap_or(Memory::host(ptr::null(), 0))
    }

    /// Equally long spans, cut so that none is scattered.
    fn in_step(&self, spans: [Span; 2]) -> impl Iterator<Item = [Span; 2]> {
        runs(spans[0], spans.iter().any(|&span| self.plan.is_scattered(span))).map(move |run| spans.map(&run))
    }
}

/// Functions that give each cell in turn of a span as long as `like`, if `by_cell`, and else one that gives all.
fn runs(like: Span, by_cell: bool) -> impl Iterator<Item = impl Fn(Span) -> Span> {
    (0..if by_cell { like.cells.count() } else { 1 }).map(move |index| {
        move |span: Span| if by_cell { span.part(Cells::at(span.cells.start as usize + index, 1)) } else { span }
    })
}

fn overlap(a: Memory, b: Memory) -> bool {
    a.len > 0 && b.len > 0 && a.address < b.address + b.len && b.address < a.address + a.len
}
