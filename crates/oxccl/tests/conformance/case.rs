//! A collective with inputs that any rank can work out, and so with a known result.

use std::ptr;

use oxccl::gpu::Stream;
use oxccl::raw::{Call, Collective, Scalar};
use oxccl::{Communicator, DataType, ReduceOp};
use oxccl_reference::{Data, fill, first_wrong, reduce_across};

use crate::buffer::{Buffer, POISON};
use crate::platform::MOST_RANKS;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub count: usize,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub root: usize,
    pub in_place: bool,
    pub data: Data,
    /// Each rank's buffers are a different number of elements off alignment.
    pub misaligned: bool,
    /// Each rank has its own scalar, and its own bias.
    pub scale: Scale,
    pub bias: bool,
    /// The buffers can be windows.
    pub shareable: bool,
    pub zero_ctas: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    None,
    Value,
    InMemory,
}

/// In the place of a part's number, for a rank's other inputs.
const BIAS: usize = MOST_RANKS;
const SCALAR: usize = MOST_RANKS + 1;

/// Inputs repeat after this many elements, and so results do, which spares the slow reference most of its work. It is
/// prime: the algorithms cut buffers at round numbers, and so a piece in the wrong place still has the wrong values.
const PERIOD: usize = 16_381;

impl Case {
    pub fn new(collective: Collective, count: usize) -> Self {
        let (dtype, op, data, scale) = (DataType::F32, ReduceOp::Sum, Data::Ordinary, Scale::None);
        let [in_place, misaligned, bias, shareable, zero_ctas] = [false; 5];
        Self { collective, count, dtype, op, root: 0, in_place, data, misaligned, scale, bias, shareable, zero_ctas }
    }

    /// Elements `part` of `rank`'s input, in parts of `count`.
    fn input(&self, rank: usize, part: usize) -> Vec<u8> {
        if part == SCALAR { self.period(rank, part) } else { self.repeated([self.period(rank, part)]) }
    }

    /// One part for each of `periods`.
    fn repeated(&self, periods: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
        let (periods, len) = (Vec::from_iter(periods), self.count * self.dtype.size());
        let mut bytes = Vec::with_capacity(periods.len() * len);
        for period in periods.iter().filter(|period| !period.is_empty()) {
            (0..len).step_by(period.len()).for_each(|at| bytes.extend(&period[..period.len().min(len - at)]));
        }
        bytes
    }

    fn period(&self, rank: usize, part: usize) -> Vec<u8> {
        let (count, data) = if part == SCALAR { (1, Data::Ordinary) } else { (self.count.min(PERIOD), self.data) };
        let mut bytes = vec![0; count * self.dtype.size()];
        fill(self.dtype, data, ((self.count * MOST_RANKS + rank) * (SCALAR + 1) + part) as u64, &mut bytes);
        bytes
    }

    fn expected(&self, rank: usize, hosts: &[usize]) -> Vec<u8> {
        use Collective::*;
        let part = if matches!(self.collective, ReduceScatter | AllToAll | Scatter) { rank } else { 0 };
        let of_all = |part| (0..hosts.len()).map(|source| self.period(source, part)).collect::<Vec<_>>();
        match self.collective {
            Reduce | Gather if rank != self.root => Vec::new(),
            Broadcast | Scatter => self.input(self.root, part),
            AllGather | AllToAll | Gather => self.repeated(of_all(part)),
            _ => {
                let (scalars, bias) = (of_all(SCALAR), self.bias.then(|| self.period(rank, BIAS)));
                let scalars = (self.scale != Scale::None).then(|| slices(&scalars));
                let (inputs, scalars) = (of_all(part), scalars.as_deref());
                self.repeated([reduce_across(self.dtype, self.op, &slices(&inputs), hosts, scalars, bias.as_deref())])
            }
        }
    }
}

fn slices(buffers: &[Vec<u8>]) -> Vec<&[u8]> {
    buffers.iter().map(Vec::as_slice).collect()
}

/// A case with its buffers filled, ready to be called.
pub struct Prepared<'a> {
    pub call: Call,
    case: Case,
    /// Each buffer, with what it must hold afterwards. The first has the output, and the next the input if that is
    /// apart.
    pub buffers: Vec<(Buffer<'a>, Vec<u8>)>,
}

impl<'a> Prepared<'a> {
    pub fn new(stream: Option<&'a Stream>, comm: &Communicator, case: Case) -> Self {
        use Collective::*;
        let (rank, size, element) = (comm.rank(), comm.size(), case.dtype.size());
        let call = Call::new(case.collective, ptr::null(), ptr::null_mut(), case.count, case.dtype);
        let mut call = call.with_op(case.op).with_root(case.root);
        call.zero_ctas = case.zero_ctas;
        let parts = call.send_bytes(rank, size).checked_div(call.bytes()).unwrap_or(0);
        let input = case.repeated((0..parts).map(|part| case.period(rank, part)));
        let output = case.expected(rank, &comm.hosts());
        let buffer = |bytes: &[u8], salt: usize| {
            let offset = if case.misaligned { (rank + salt) % 5 * element } else { 0 };
            if case.shareable { Buffer::shareable(stream, bytes, offset) } else { Buffer::new(stream, bytes, offset) }
        };

        let mut buffers = if case.in_place {
            let own = |applies: bool| if applies { rank * call.bytes() } else { 0 };
            let send = own(matches!(case.collective, AllGather | Gather));
            let recv = own(matches!(case.collective, ReduceScatter | Scatter));
            let mut contents = vec![POISON; (send + input.len()).max(recv + output.len())];
            contents[send..][..input.len()].copy_from_slice(&input);
            let buffer = buffer(&contents, 1);
            contents[recv..][..output.len()].copy_from_slice(&output);
            (call.send, call.recv) = (buffer.as_ptr().wrapping_add(send), buffer.as_ptr().wrapping_add(recv));
            vec![(buffer, contents)]
        } else {
            let (send, recv) = (buffer(&input, 1), buffer(&vec![POISON; output.len()], 3));
            // A buffer that a rank does not use may be null.
            let if_used = |buffer: &Buffer| if buffer.len > 0 { buffer.as_ptr() } else { ptr::null_mut() };
            (call.send, call.recv) = (if_used(&send), if_used(&recv));
            vec![(recv, output), (send, input)]
        };

        let mut other_input = |part| {
            let bytes = case.input(rank, part);
            buffers.push((buffer(&bytes, 2), bytes));
            buffers[buffers.len() - 1].0.as_ptr()
        };
        if case.bias {
            call.bias = other_input(BIAS);
        }
        call.scale = match case.scale {
            Scale::None => None,
            Scale::InMemory => Some(Scalar::At(other_input(SCALAR))),
            Scale::Value => {
                Some(Scalar::Value([case.input(rank, SCALAR), vec![0; 8]].concat()[..8].try_into().unwrap()))
            }
        };
        Self { call, case, buffers }
    }

    /// Checks every buffer, and returns the contents of the one with the output.
    pub fn verify(&self) -> Vec<u8> {
        let contents = self.buffers.iter().map(|(buffer, expected)| {
            let (actual, case) = (buffer.read(), self.case);
            if let Some(index) = first_wrong(case.dtype, expected, &actual) {
                let element = |bytes: &[u8]| bytes[index * case.dtype.size()..][..case.dtype.size()].to_vec();
                panic!("{case:?}: element {index} is {:02x?}, not {:02x?}", element(&actual), element(expected));
            }
            assert!(case.collective.reduces() || actual == *expected, "{case:?}: moving data changed a NaN");
            actual
        });
        contents.collect::<Vec<_>>().swap_remove(0)
    }

    /// Poisons an output that is apart from the input, so that the call can be made again.
    pub fn reset(&mut self) {
        assert!(!self.case.in_place);
        let output = &mut self.buffers[0].0;
        output.write(&vec![POISON; output.len]);
    }
}
