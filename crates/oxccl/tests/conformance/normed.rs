//! An all-reduce with RMSNorm whose inputs any rank can work out, and so with a known result.

use std::ptr;

use oxccl::DataType::{Bf16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F16, F32};
use oxccl::gpu::Stream;
use oxccl::raw::{Call, Norm};
use oxccl::{Communicator, DataType, ReduceOp};
use oxccl_reference::{Data, fill, first_wrong, reduce_across, rmsnorm};

use crate::buffer::{Buffer, POISON};
use crate::rank::Rank;

/// Tokens repeat after this many, which spares the slow reference most of its work. It is prime, so that a token in the
/// wrong place has the wrong values. They do not depend on how many there are, so neither may a token's bits.
const PERIOD: usize = 7;
const SCALE: f32 = 0.013;

/// Which of a call's four buffers there are, and which are the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Buffers {
    Apart,
    /// The output replaces the input, and the new residual the old.
    InPlace,
    /// The new residual replaces the input, and the output the old residual.
    Crossed,
    /// There is no old residual.
    FirstLayer,
    /// There is no new residual.
    LastLayer,
    /// There is neither, and the output replaces the input.
    OnlyData,
}

#[derive(Clone, Copy, Debug)]
pub struct Normed {
    pub tokens: usize,
    pub hidden: usize,
    pub dtype: DataType,
    /// With these, an output never replaces an input.
    pub fp8: Option<DataType>,
    pub has_scale: bool,
    pub epsilon: f32,
    pub buffers: Buffers,
    pub data: Data,
    /// The ranks whose buffers are each a different number of elements off alignment, one bit each.
    pub misaligned: usize,
    pub shareable: bool,
}

impl Normed {
    pub fn new(tokens: usize, hidden: usize, dtype: DataType) -> Self {
        let (buffers, data, [has_scale, shareable]) = (Buffers::InPlace, Data::Ordinary, [false; 2]);
        Self { tokens, hidden, dtype, fp8: None, has_scale, epsilon: 1e-5, buffers, data, misaligned: 0, shareable }
    }

    /// One hostile element makes its whole token NaN. So most tokens have them only where they are tiny.
    fn period(&self, seed: usize) -> Vec<u8> {
        let token = |nth: usize| {
            let mut bytes = self.draw(seed * PERIOD + nth, if nth < 4 { self.data } else { Data::Ordinary });
            let is_huge = |element: &&mut [u8]| {
                let magnitude = oxccl_reference::decode(self.dtype, element).abs();
                magnitude.is_nan() || magnitude > [1e-30, 1e-4, 1e3][nth % 3]
            };
            if self.data == Data::Hostile && nth < 3 {
                bytes.chunks_mut(self.dtype.size()).filter(is_huge).for_each(|element| element.fill(0));
            }
            bytes
        };
        (0..self.tokens.min(PERIOD)).flat_map(token).collect()
    }

    fn draw(&self, seed: usize, data: Data) -> Vec<u8> {
        let mut bytes = vec![0; self.hidden * self.dtype.size()];
        fill(self.dtype, data, seed as u64, &mut bytes);
        bytes
    }

    fn repeated(&self, period: &[u8], dtype: DataType) -> Vec<u8> {
        let mut bytes = period.repeat(self.tokens.div_ceil(PERIOD));
        bytes.truncate(self.tokens * self.hidden * dtype.size());
        bytes
    }
}

/// A case with its buffers filled, ready to be called.
pub struct Prepared<'a> {
    pub call: Call,
    case: Normed,
    /// The input comes first.
    pub buffers: Vec<Held<'a>>,
}

pub struct Held<'a> {
    pub buffer: Buffer<'a>,
    dtype: DataType,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl<'a> Prepared<'a> {
    pub fn new(stream: Option<&'a Stream>, comm: &Communicator, case: Normed) -> Self {
        use Buffers::*;
        let (rank, hosts, dtype) = (comm.rank(), comm.hosts(), case.dtype);
        let output_type = case.fp8.unwrap_or(dtype);
        let inputs = Vec::from_iter((0..hosts.len()).map(|source| case.period(source + 2)));
        let residual = (!matches!(case.buffers, FirstLayer | OnlyData)).then(|| case.period(1));
        let (weight, terms) = (case.draw(0, case.data), Vec::from_iter(inputs.iter().map(Vec::as_slice)));
        let sum = reduce_across(dtype, ReduceOp::Sum, &terms, &hosts, None, residual.as_deref());
        let output = rmsnorm(dtype, &sum, &weight, case.epsilon, (output_type, case.has_scale.then_some(SCALE)));
        let (sum, output) = (case.repeated(&sum, dtype), case.repeated(&output, output_type));

        let mut buffers = Vec::<Held<'a>>::new();
        let mut hold = |bytes: Vec<u8>, dtype: DataType| {
            let offset = (case.misaligned >> (rank % 64) & 1) * (1 + (rank + buffers.len()) % 3) * dtype.size();
            let make = if case.shareable && buffers.is_empty() { Buffer::shareable } else { Buffer::new };
            buffers.push(Held { buffer: make(stream, &bytes, offset), dtype, before: bytes.clone(), after: bytes });
            buffers.len() - 1
        };
        let input = hold(case.repeated(&inputs[rank], dtype), dtype);
        let residual = residual.map(|period| hold(case.repeated(&period, dtype), dtype));
        let (weight, scale) = (hold(weight, dtype), case.has_scale.then(|| hold(SCALE.to_ne_bytes().into(), F32)));
        let residual_out = match case.buffers {
            InPlace => residual,
            Crossed => Some(input),
            Apart | FirstLayer => Some(hold(vec![POISON; sum.len()], dtype)),
            LastLayer | OnlyData => None,
        };
        let normed = match (case.buffers, case.fp8) {
            (InPlace | OnlyData, None) => input,
            (Crossed, None) => residual.unwrap(),
            _ => hold(vec![POISON; output.len()], output_type),
        };
        buffers[normed].after = output;
        residual_out.into_iter().for_each(|index| buffers[index].after = sum.clone());

        let at = |index: Option<usize>| index.map_or(ptr::null_mut(), |index| buffers[index].buffer.as_ptr());
        let norm = Norm::new(case.hidden, at(Some(weight)), case.epsilon, at(Some(normed)), output_type);
        let (norm, residuals) = (norm.with_scale(at(scale).cast()), (at(residual).cast_const(), at(residual_out)));
        Self {
            call: Call::all_reduce_rmsnorm(at(Some(input)), residuals, case.tokens, dtype, norm).unwrap(),
            case,
            buffers,
        }
    }

    pub fn verify(&self) {
        for (nth, Held { buffer, dtype, after, .. }) in self.buffers.iter().enumerate() {
            let (actual, case) = (buffer.read(), self.case);
            if let Some(index) = first_wrong(*dtype, after, &actual) {
                let element = |bytes: &[u8]| bytes[index * dtype.size()..][..dtype.size()].to_vec();
                panic!(
                    "{case:?}: element {index} of buffer {nth} is {:02x?}, not {:02x?}",
                    element(&actual),
                    element(after)
                );
            }
        }
    }

    /// Lets the call be made again.
    pub fn reset(&mut self) {
        self.buffers.iter_mut().for_each(|held| held.buffer.write(&held.before));
    }
}

impl Rank {
    /// Makes the call and compares all that it should and should not have written with the reference.
    pub fn verify_normed(&self, comm: &Communicator, case: Normed) {
        let prepared = Prepared::new(self.stream.as_ref(), comm, case);
        self.complete(comm, prepared.call).unwrap();
        prepared.verify();
    }
}

/// Every type, with every output type and way to pass the buffers.
pub fn variants(tokens: usize, hidden: usize) -> impl Iterator<Item = Normed> {
    use Buffers::*;
    let outputs = [
        (InPlace, None, false),
        (Apart, Some(F8E4M3), true),
        (Crossed, None, false),
        (FirstLayer, Some(F8E5M2), false),
        (LastLayer, None, false),
        (InPlace, Some(F8E5M2Fnuz), true),
        (OnlyData, None, false),
        (Apart, Some(F8E4M3Fnuz), true),
    ];
    // The numbers of types and of outputs have no common factor, so a few cases in a row are all different.
    (0..3 * outputs.len()).map(move |nth| {
        let (buffers, fp8, has_scale) = outputs[nth % outputs.len()];
        Normed { buffers, fp8, has_scale, ..Normed::new(tokens, hidden, [Bf16, F16, F32][nth % 3]) }
    })
}
