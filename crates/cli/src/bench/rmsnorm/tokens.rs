//! The data of one type and hidden size, its right results, and where it lies: the weight, and then each call's
//! activations and residual.

use std::ops::Range;

use oxccl::{DataType, ReduceOp};
use oxccl_reference::{Data, fill, reduce_across, rmsnorm, rmsnorm_error};

use super::{WAYS, Way};
use crate::bench::pattern::Pattern;
use crate::bench::slot::ALIGNMENT;

pub const EPSILON: f32 = 1e-6;
/// Tokens repeat after this many. It is prime, so that one in the wrong place shows.
const PERIOD: usize = 7;

pub struct Tokens {
    pub dtype: DataType,
    pub weight: Vec<u8>,
    /// The activations and the residual before a call, and after it each way.
    before: [Pattern; 2],
    after: [[Pattern; 2]; 3],
    /// Of the fused and the unfused output, against `f64`.
    pub errors: [f64; 2],
}

impl Tokens {
    pub fn new(dtype: DataType, hidden: usize, rank: usize, hosts: &[usize]) -> Self {
        let draw = |seed: usize, tokens: usize| {
            let mut elements = vec![0; tokens * hidden * dtype.size()];
            fill(dtype, Data::Ordinary, seed as u64, &mut elements);
            elements
        };
        let (weight, residual) = (draw(hosts.len(), 1), draw(hosts.len() + 1, PERIOD));
        let inputs = Vec::from_iter((0..hosts.len()).map(|seed| draw(seed, PERIOD)));
        let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
        let sum = |inputs: &[&[u8]], hosts, bias| reduce_across(dtype, ReduceOp::Sum, inputs, hosts, None, bias);
        let after = WAYS.map(|way| {
            let total = match way {
                Way::Fused => sum(&inputs, hosts, Some(&residual)),
                Way::Unfused => sum(&[&sum(&inputs, hosts, None)], &[0], Some(&residual)),
                Way::NormAlone => sum(&[inputs[rank]], &[0], Some(&residual)),
            };
            [rmsnorm(dtype, &total, &weight, EPSILON, (dtype, None)), total]
        });
        let terms = [&inputs[..], &[&residual]].concat();
        let error = |way: Way| rmsnorm_error(dtype, &terms, &weight, EPSILON, &after[way as usize][0]);
        Self {
            dtype,
            before: [inputs[rank], &residual].map(|period| Pattern::new(dtype, period)),
            errors: [Way::Fused, Way::Unfused].map(error),
            after: after.map(|periods| periods.map(|period| Pattern::new(dtype, &period))),
            weight,
        }
    }

    pub fn hidden(&self) -> usize {
        self.weight.len() / self.dtype.size()
    }

    /// Where the `nth` call's buffers start.
    pub fn offset(&self, tokens: usize, nth: usize) -> usize {
        let padded = |tokens: usize| (tokens * self.weight.len()).next_multiple_of(ALIGNMENT);
        padded(1) + 2 * nth * padded(tokens)
    }

    /// The activations and the residual of the `nth` call.
    pub fn buffers(&self, tokens: usize, nth: usize) -> [Range<usize>; 2] {
        let (first, next) = (self.offset(tokens, nth), self.offset(tokens, nth + 1));
        [first, first.midpoint(next)].map(|start| start..start + tokens * self.weight.len())
    }

    /// The `nth` call starts `phase + nth` tokens into the period.
    pub fn prepare(&self, (tokens, calls): (usize, usize), phase: usize, memory: &mut [u8]) {
        memory[..self.weight.len()].copy_from_slice(&self.weight);
        for nth in 0..calls {
            for (pattern, range) in self.before.iter().zip(self.buffers(tokens, nth)) {
                pattern.write((phase + nth) * self.hidden(), &mut memory[range]);
            }
        }
    }

    /// The wrong elements of the worst call.
    pub(super) fn most_wrong(&self, way: Way, (tokens, calls): (usize, usize), phase: usize, memory: &[u8]) -> usize {
        let wrong = |nth: usize| {
            let buffers = self.after[way as usize].iter().zip(self.buffers(tokens, nth));
            buffers.map(|(pattern, range)| pattern.count_wrong((phase + nth) * self.hidden(), &memory[range])).sum()
        };
        (0..calls).map(wrong).max().unwrap_or(0)
    }
}
