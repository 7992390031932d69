//! A mixture of experts in `f64`, with no rounding on the way, and data to run one on.

use oxccl_core::DataType;

use crate::{Random, decode, encode};

/// The experts' weights, as PyTorch holds them.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    /// `f16` or `bf16`.
    pub dtype: DataType,
    /// How many there are.
    pub experts: usize,
    /// The elements of a token.
    pub hidden: usize,
    /// The elements between an expert's two products.
    pub inter: usize,
    /// `[experts, 2 * inter, hidden]`, with the gate's rows first.
    pub gate_up: &'a [u8],
    /// `[experts, hidden, inter]`.
    pub down: &'a [u8],
}

impl Layer<'_> {
    /// What `expert` makes of one token.
    pub fn expert(&self, expert: usize, token: &[u8]) -> Vec<f64> {
        assert!(expert < self.experts && token.len() == self.hidden * self.dtype.size());
        let token = Vec::from_iter(token.chunks(self.dtype.size()).map(|bytes| decode(self.dtype, bytes)));
        let both = self.times(self.gate_up, expert, 2 * self.inter, &token);
        let (gate, up) = both.split_at(self.inter);
        let middle = Vec::from_iter(gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
        self.times(self.down, expert, self.hidden, &middle)
    }

    /// The weighted sum of what the experts `ids` make of one token. A negative id is a dropped slot.
    pub fn token(&self, token: &[u8], ids: &[i64], weights: &[f32]) -> Vec<f64> {
        let mut sums = vec![0.0; self.hidden];
        for (&id, &weight) in ids.iter().zip(weights).filter(|(id, _)| **id >= 0) {
            let terms = self.expert(id as usize, token);
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += f64::from(weight) * term);
        }
        sums
    }

    /// The product of matrix `nth` of `matrices`, which has `rows`, with `vector`.
    fn times(&self, matrices: &[u8], nth: usize, rows: usize, vector: &[f64]) -> Vec<f64> {
        let table = every_value(self.dtype);
        let dot = |row: &[[u8; 2]]| {
            row.iter().zip(vector).map(|(bits, factor)| table[usize::from(u16::from_ne_bytes(*bits))] * factor).sum()
        };
        matrices.as_chunks().0.chunks(vector.len()).skip(nth * rows).take(rows).map(dot).collect()
    }
}

/// Indexed by bits. A large layer has too many weights to decode each.
fn every_value(dtype: DataType) -> &'static [f64] {
    static TABLES: [std::sync::OnceLock<Vec<f64>>; 2] = [const { std::sync::OnceLock::new() }; 2];
    assert!(matches!(dtype, DataType::F16 | DataType::Bf16), "experts are not {dtype}");
    TABLES[usize::from(dtype == DataType::F16)]
        .get_or_init(|| (0..=u16::MAX).map(|bits| decode(dtype, &bits.to_ne_bytes())).collect())
}

/// `len` 16-bit floats of mean 0 and standard deviation `deviation`. Weights keep their input's size with one of
/// `1 / sqrt(columns)`.
pub fn values(dtype: DataType, seed: u64, len: usize, deviation: f64) -> Vec<u8> {
    assert_eq!(dtype.size(), 2);
    // Each random byte picks one of these, which makes gigabytes in a second.
    let choices: [[u8; 2]; 256] = std::array::from_fn(|nth| {
        let mut bytes = [0; 2];
        encode(dtype, (nth as f64 - 127.5) / 128.0 * 3f64.sqrt() * deviation, &mut bytes);
        bytes
    });
    let mut random = Random(Random(seed).bits());
    let mut values = vec![0; 2 * len.next_multiple_of(8)];
    for eight in values.as_chunks_mut::<16>().0 {
        eight.copy_from_slice(random.bits().to_le_bytes().map(|byte| choices[usize::from(byte)]).as_flattened());
    }
    values.truncate(2 * len);
    values
}

/// For each of `tokens`, `topk` different experts, and weights that add up to 1.
pub fn routing(seed: u64, tokens: usize, experts: usize, topk: usize) -> (Vec<i64>, Vec<f32>) {
    let (mut random, mut all) = (Random(Random(seed).bits()), Vec::from_iter(0..experts as i64));
    let (mut ids, mut weights) = (Vec::new(), Vec::new());
    for _ in 0..tokens {
        (0..topk).for_each(|slot| all.swap(slot, slot + random.up_to(experts - slot - 1)));
        ids.extend(&all[..topk]);
        let scores = Vec::from_iter((0..topk).map(|_| 100.0 + random.up_to(900) as f32));
        weights.extend(scores.iter().map(|score| score / scores.iter().sum::<f32>()));
    }
    (ids, weights)
}

/// The root of the summed squares of the differences, over that of the `right` values. It is infinite for a NaN, and
/// for anything but zeros where all should be.
pub fn relative_error(dtype: DataType, output: &[u8], right: &[f64]) -> f64 {
    assert_eq!(output.len(), right.len() * dtype.size());
    let differences = output.chunks(dtype.size()).zip(right).map(|(bytes, right)| decode(dtype, bytes) - right);
    match differences.map(|it| it * it).sum::<f64>() {
        0.0 => 0.0,
        squares if squares.is_nan() => f64::INFINITY,
        squares => (squares / right.iter().fold(0.0, |sum, it| sum + it * it)).sqrt(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(values: &[f32]) -> Vec<u8> {
        values.iter().flat_map(|&value| half::bf16::from_f32(value).to_ne_bytes()).collect()
    }

    #[test]
    fn a_token_is_the_weighted_sum_of_its_experts() {
        let (gate_up, down) = (bytes(&[9., 9., 9., 9., 1., 0., 0., 2.]), bytes(&[9., 9., 1., -3.]));
        let layer = Layer { dtype: DataType::Bf16, experts: 2, hidden: 2, inter: 1, gate_up: &gate_up, down: &down };
        // The gate is 1, whose SiLU is 0.7310585786, and the other factor is 4.
        let output = layer.token(&bytes(&[1., 2.]), &[-1, 1], &[7., 0.5]);
        assert!((output[0] - 1.462_117_157).abs() < 1e-8 && (output[1] + 4.386_351_472).abs() < 1e-8, "{output:?}");
    }

    #[test]
    fn nothing_passes_for_a_nan_or_for_zeros() {
        let error = |output: &[f32], right: &[f64]| relative_error(DataType::Bf16, &bytes(output), right);
        assert_eq!([error(&[3., 5.], &[3., 4.]), error(&[0.], &[0.])], [0.2, 0.0]);
        assert_eq!([error(&[f32::NAN], &[1.]), error(&[1.], &[0.])], [f64::INFINITY; 2]);
    }
}
