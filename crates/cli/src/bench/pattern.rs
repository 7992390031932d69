//! Inputs and their right results, at any size.
//!
//! The reference is far slower than a collective, so data repeats, and the reference reduces one period of it.

use oxccl::DataType;
use oxccl::raw::Scalar;
use oxccl_reference::{Data, count_wrong, fill, reduce_across};

use super::operation::Operator;

/// In elements. It is prime, so that a chunk that lands in the wrong place shows.
const PERIOD: usize = 4099;

/// Every rank's input for one type, and what one rank must get from reducing them by one operator.
#[derive(Debug)]
pub struct Patterns {
    pub inputs: Vec<Pattern>,
    /// This rank's own, as is the bias.
    pub scale: Option<Scalar>,
    pub bias: Option<Pattern>,
    pub reduced: Pattern,
}

impl Patterns {
    pub fn new(dtype: DataType, op: Operator, has_bias: bool, (rank, hosts): (usize, &[usize])) -> Self {
        let ranks = hosts.len();
        let draw = |seed: usize, count: usize| {
            let mut elements = vec![0; count * dtype.size()];
            fill(dtype, Data::Ordinary, seed as u64, &mut elements);
            elements
        };
        let inputs: Vec<_> = (0..ranks).map(|seed| draw(seed, PERIOD)).collect();
        let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
        let (bias, scalars) = (has_bias.then(|| draw(ranks + rank, PERIOD)), draw(2 * ranks, ranks));
        let scalars = (op == Operator::MulSum).then(|| Vec::from_iter(scalars.chunks(dtype.size())));
        let reduced = reduce_across(dtype, op.combines_by(), &inputs, hosts, scalars.as_deref(), bias.as_deref());
        let padded = |scalar: &[u8]| std::array::from_fn(|index| scalar.get(index).copied().unwrap_or(0));
        Self {
            inputs: inputs.iter().map(|input| Pattern::new(dtype, input)).collect(),
            scale: scalars.map(|scalars| Scalar::Value(padded(scalars[rank]))),
            bias: bias.map(|bias| Pattern::new(dtype, &bias)),
            reduced: Pattern::new(dtype, &reduced),
        }
    }
}

/// An endless sequence of elements. A buffer holds it from some element on, its *phase*.
#[derive(Debug)]
pub struct Pattern {
    dtype: DataType,
    /// So that a whole period follows every phase.
    two_periods: Vec<u8>,
}

impl Pattern {
    pub fn new(dtype: DataType, period: &[u8]) -> Self {
        Self { dtype, two_periods: period.repeat(2) }
    }

    pub fn write(&self, phase: usize, out: &mut [u8]) {
        let period = self.period(phase);
        out.chunks_mut(period.len()).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    }

    /// Gets every bit wrong, so that an element that a call leaves alone cannot pass.
    pub fn poison(&self, phase: usize, out: &mut [u8]) {
        let period = self.period(phase);
        for chunk in out.chunks_mut(period.len()) {
            chunk.iter_mut().zip(period).for_each(|(byte, right)| *byte = !right);
        }
    }

    pub fn count_wrong(&self, phase: usize, actual: &[u8]) -> usize {
        let period = self.period(phase);
        let pairs = actual.chunks(period.len()).map(|chunk| (&period[..chunk.len()], chunk));
        pairs.filter(|(right, chunk)| right != chunk).map(|(right, chunk)| count_wrong(self.dtype, right, chunk)).sum()
    }

    fn period(&self, phase: usize) -> &[u8] {
        let bytes = self.two_periods.len() / 2;
        &self.two_periods[phase * self.dtype.size() % bytes..][..bytes]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poison_one_bit_and_a_shift_are_all_noticed() {
        let count = 2 * PERIOD + 5;
        for &dtype in DataType::NCCL {
            let pattern = Patterns::new(dtype, Operator::MulSum, true, (1, &[0, 1, 0])).reduced;
            let mut buffer = vec![0; count * dtype.size()];
            pattern.poison(7, &mut buffer);
            assert_eq!(pattern.count_wrong(7, &buffer), count, "{dtype}");
            pattern.write(7, &mut buffer);
            assert_eq!(pattern.count_wrong(7, &buffer), 0, "{dtype}");
            assert!(pattern.count_wrong(7 + 4096, &buffer) > count / 2, "{dtype}");
            buffer[(count - 1) * dtype.size()] ^= 1;
            assert_eq!(pattern.count_wrong(7, &buffer), 1, "{dtype}");
        }
    }
}
