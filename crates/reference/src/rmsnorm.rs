//! The normalisation that ends an all-reduce with RMSNorm. Its input is the all-reduce's result, with the residual as
//! the bias.

use oxccl_core::DataType;

use crate::{decode, encode};

/// The squares that are folded together.
const RUN: usize = 256;
const PARTIALS: usize = 32;

/// What every rank must get for `tokens`, each of which has as many elements as `weight`. Every operation is in `f32`.
///
/// # Panics
/// Unless there is a whole number of tokens.
pub fn rmsnorm(dtype: DataType, tokens: &[u8], weight: &[u8], epsilon: f32, to: (DataType, Option<f32>)) -> Vec<u8> {
    assert!(tokens.len().is_multiple_of(weight.len()), "the last token is not whole");
    let values = |bytes: &[u8]| Vec::from_iter(bytes.chunks(dtype.size()).map(|bytes| decode(dtype, bytes) as f32));
    let (weight, (output_type, scale)) = (values(weight), to);
    let mut output = vec![0; tokens.len() / dtype.size() * output_type.size()];
    let mut elements = output.chunks_mut(output_type.size());
    for token in values(tokens).chunks(weight.len()) {
        let mean = sum_of_squares(token) / token.len() as f32;
        let factor = 1.0 / (mean + epsilon).sqrt();
        for ((value, weight), element) in token.iter().zip(&weight).zip(&mut elements) {
            let result = value * factor * weight;
            encode(output_type, scale.map_or(result, |scale| result * (1.0 / scale)).into(), element);
        }
    }
    output
}

/// Each run is filled up with zeros and folded. The runs' sums are dealt to the partial sums in turn, and those folded.
fn sum_of_squares(token: &[f32]) -> f32 {
    let mut partials = vec![0.0; PARTIALS];
    for (nth, run) in token.chunks(RUN).enumerate() {
        let mut squares = Vec::from_iter(run.iter().map(|value| value * value));
        squares.resize(RUN, 0.0);
        partials[nth % PARTIALS] += fold(squares);
    }
    fold(partials)
}

/// Adds the second half to the first, until one number is left.
fn fold(mut values: Vec<f32>) -> f32 {
    while values.len() > 1 {
        let (low, high) = values.split_at(values.len() / 2);
        values = low.iter().zip(high).map(|(low, high)| low + high).collect();
    }
    values[0]
}

/// How far `output` is from the norm of the sum of `terms` in `f64`: the root of the summed squares of the differences,
/// over that of the right values.
pub fn rmsnorm_error(dtype: DataType, terms: &[&[u8]], weight: &[u8], epsilon: f32, output: &[u8]) -> f64 {
    let value = |bytes: &[u8], index: usize| decode(dtype, &bytes[index * dtype.size()..]);
    let (hidden, (mut differences, mut squares)) = (weight.len() / dtype.size(), (0.0, 0.0));
    for first in (0..output.len() / dtype.size()).step_by(hidden) {
        let token = Vec::from_iter((first..first + hidden).map(|at| terms.iter().map(|it| value(it, at)).sum::<f64>()));
        let root = (token.iter().map(|it| it * it).sum::<f64>() / hidden as f64 + f64::from(epsilon)).sqrt();
        for (column, sum) in token.iter().enumerate() {
            let right = sum / root * value(weight, column);
            differences += (value(output, first + column) - right).powi(2);
            squares += right * right;
        }
    }
    (differences / squares).sqrt()
}

#[cfg(test)]
mod tests {
    use oxccl_core::DataType::{Bf16, F16, F32};
    use oxccl_core::ReduceOp::Sum;

    use super::*;
    use crate::{Data, fill, reduce, reduce_with};

    #[test]
    fn squares_are_folded_and_not_added_in_turn() {
        // 2^24 + 1 rounds to 2^24, so ones count only if they meet each other before they meet the first square.
        let with_ones_at = |places: [usize; 2]| {
            let mut token = vec![0.0; 40 * RUN];
            (token[0], token[places[0]], token[places[1]]) = (4096.0, 1.0, 1.0);
            sum_of_squares(&token) - 16_777_216.0
        };
        assert_eq!([[1, 129], [1, 2], [1, 3], [128, 64]].map(with_ones_at), [2.0, 0.0, 2.0, 0.0]);
        assert_eq!([[RUN, 33 * RUN], [RUN, 2 * RUN], [16 * RUN, 32 * RUN]].map(with_ones_at), [2.0, 0.0, 0.0]);
    }

    #[test]
    fn the_fused_call_is_no_further_from_f64_than_the_unfused_one() {
        // The unit roundoff, which is more than the typical error of two roundings. f32 also rounds each operation.
        for (dtype, most) in [(Bf16, 2f64.powi(-8)), (F16, 2f64.powi(-11)), (F32, 2f64.powi(-22))] {
            for (ranks, hidden) in [(2, 4096), (8, 8192), (3, 1001)] {
                let draw = |seed: usize, tokens: usize| {
                    let mut bytes = vec![0; tokens * hidden * dtype.size()];
                    fill(dtype, Data::Ordinary, seed as u64, &mut bytes);
                    bytes
                };
                let (weight, terms) = (draw(99, 1), Vec::from_iter((0..=ranks).map(|seed| draw(seed, 4))));
                let terms = Vec::from_iter(terms.iter().map(Vec::as_slice));
                let error = |inputs: &[&[u8]]| {
                    let sums = reduce_with(dtype, Sum, inputs, None, Some(terms[ranks]));
                    rmsnorm_error(dtype, &terms, &weight, 1e-6, &rmsnorm(dtype, &sums, &weight, 1e-6, (dtype, None)))
                };
                let (fused, unfused) = (error(&terms[..ranks]), error(&[&reduce(dtype, Sum, &terms[..ranks])]));
                assert!(0.0 < fused && fused <= unfused && fused < most, "{dtype}, {ranks}: {fused:e}, {unfused:e}");
            }
        }
    }
}
