//! Reductions in several steps, as schedules make them, must give the reference's bits.

use oxccl_core::{DataType, ReduceOp};
use oxccl_reduce::{Finish, Operand, Reducer};
use oxccl_reference::{self as reference, Data};

use crate::{GUARD, REDUCERS, kernels};

#[derive(Clone)]
struct Values {
    bytes: Vec<u8>,
    is_wide: bool,
}

#[derive(Clone, Copy, Debug)]
struct Steps {
    reducer: Reducer,
    dtype: DataType,
    op: ReduceOp,
    count: usize,
}

impl Steps {
    fn all(count: usize) -> impl Iterator<Item = Self> {
        kernels().flat_map(move |(dtype, op)| REDUCERS.iter().map(move |&reducer| Self { reducer, dtype, op, count }))
    }

    fn draw(self, data: Data, seed: usize) -> Values {
        let mut bytes = vec![0; self.count * self.dtype.size()];
        reference::fill(self.dtype, data, (self.count * 4096 + seed) as u64, &mut bytes);
        Values { bytes, is_wide: false }
    }

    fn finish(self, exponent: i8, ranks: usize) -> Finish {
        Finish { exponent, divisor: if self.op == ReduceOp::Avg { ranks } else { 1 }, ..Finish::default() }
    }

    /// One step, which runs in place if its first input has the output's width, and must write nothing else.
    fn run(self, inputs: &[Values], finish: Finish, rounds: bool) -> Values {
        use DataType::*;
        let is_wide = !rounds && matches!(self.dtype, F16 | Bf16 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz);
        let length = self.count * if is_wide { 4 } else { self.dtype.size() };
        let mut arena = vec![GUARD; length + 512];
        let operand = |input: &Values| Operand { start: input.bytes.as_ptr(), is_wide: input.is_wide };
        let mut operands: Vec<_> = inputs.iter().map(operand).collect();
        let in_place = inputs[0].is_wide == is_wide;
        if in_place {
            arena[256..][..length].copy_from_slice(&inputs[0].bytes);
        }
        let output = arena.as_mut_ptr().wrapping_add(256);
        if in_place {
            operands[0].start = output;
        }
        // SAFETY: each buffer holds `count` elements of its width, and any two are the same or apart.
        unsafe { self.reducer.reduce_mixed((self.dtype, self.op), &operands, finish, output, is_wide, self.count) };
        let bytes = arena.drain(256..256 + length).collect();
        assert_eq!(arena, [GUARD; 512], "{self:?}");
        Values { bytes, is_wide }
    }

    fn assert_eq(self, actual: &Values, expected: &[u8], what: &str) {
        assert_eq!(reference::first_wrong(self.dtype, expected, &actual.bytes), None, "{self:?}: {what}");
    }
}

fn slices(values: &[Values]) -> Vec<&[u8]> {
    values.iter().map(|values| &values.bytes[..]).collect()
}

#[test]
fn unrounded_subtotals_give_one_hosts_bits() {
    for steps in [0, 1, 3, 16, 37, 64, 127, 211].into_iter().flat_map(Steps::all) {
        for (n, group, data) in [(2, 1, Data::Hostile), (7, 2, Data::Ordinary), (9, 4, Data::Hostile)] {
            let inputs: Vec<_> = (0..n).map(|rank| steps.draw(data, rank)).collect();
            let expected = reference::reduce(steps.dtype, steps.op, &slices(&inputs));
            let wide: Vec<_> = inputs.chunks(group).map(|some| steps.run(some, Finish::default(), false)).collect();
            steps.assert_eq(&steps.run(&wide, steps.finish(0, n), true), &expected, "wide inputs");
            let total = steps.run(&wide, Finish::default(), false);
            steps.assert_eq(&steps.run(&[total], steps.finish(0, n), true), &expected, "a wide total");
            let mixed = [&wide[..wide.len() - 1], &inputs[n - 1..]].concat();
            steps.assert_eq(&steps.run(&mixed, steps.finish(0, n), true), &expected, "mixed inputs");
            steps.assert_eq(&steps.run(&inputs, steps.finish(0, n), true), &expected, "narrow inputs");
        }
    }
}

#[test]
fn each_of_64_inputs_has_its_own_width() {
    for steps in Steps::all(67) {
        let inputs: Vec<_> = (0..64).map(|rank| steps.draw(Data::Ordinary, rank)).collect();
        let widen = |rank: usize| steps.run(&inputs[rank..=rank], Finish::default(), !rank.is_multiple_of(3));
        let total = steps.run(&(0..64).map(widen).collect::<Vec<_>>(), steps.finish(0, 64), true);
        steps.assert_eq(&total, &reference::reduce(steps.dtype, steps.op, &slices(&inputs)), "64 inputs");
    }
}

#[test]
fn rounded_partials_give_the_bits_of_several_hosts() {
    use DataType::*;
    for steps in Steps::all(75) {
        for (n, width, data) in [(3, 1, Data::Hostile), (11, 5, Data::Hostile), (300, 64, Data::Ordinary)] {
            let inputs: Vec<_> = (0..n).map(|rank| steps.draw(data, rank)).collect();
            let hosts: Vec<_> = (0..n).map(|rank| rank / width).collect();
            let shrinks =
                steps.op == ReduceOp::Avg && matches!(steps.dtype, F16 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz);
            let k = if shrinks { width.next_power_of_two().ilog2() as i8 } else { 0 };
            let partials: Vec<_> =
                inputs.chunks(width).map(|host| steps.run(host, steps.finish(-k, 1), true)).collect();
            let bias = steps.draw(data, n).bytes;
            for bias in [None, Some(&bias[..]).filter(|_| steps.op.is_arithmetic(steps.dtype))] {
                let finish = Finish { bias: bias.map_or(std::ptr::null(), <[u8]>::as_ptr), ..steps.finish(k, n) };
                let expected = reference::reduce_across(steps.dtype, steps.op, &slices(&inputs), &hosts, None, bias);
                steps.assert_eq(&steps.run(&partials, finish, true), &expected, &format!("{n} ranks by {width}"));
            }
        }
    }
}

#[test]
fn a_scale_multiplies_every_input() {
    for steps in Steps::all(131).filter(|steps| steps.op.is_arithmetic(steps.dtype)) {
        let inputs: Vec<_> = (0..3).map(|rank| steps.draw(Data::Hostile, rank)).collect();
        let scalar = &steps.draw(Data::Ordinary, 3).bytes[..steps.dtype.size()];
        let scale = Some(std::array::from_fn(|index| scalar.get(index).copied().unwrap_or(0)));
        let expected = reference::reduce_with(steps.dtype, steps.op, &slices(&inputs), Some(&[scalar; 3]), None);
        steps.assert_eq(&steps.run(&inputs, Finish { scale, ..steps.finish(0, 3) }, true), &expected, "at once");
        let scaled = |input| steps.run(input, Finish { scale, ..Finish::default() }, false);
        let products: Vec<_> = inputs.chunks(1).map(scaled).collect();
        steps.assert_eq(&steps.run(&products, steps.finish(0, 3), true), &expected, "rank by rank");
    }
}

#[test]
fn wide_values_are_f32s_in_the_order_of_their_elements() {
    use DataType::*;
    for steps in
        Steps::all(203).filter(|steps| matches!(steps.dtype, F16 | Bf16 | F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz))
    {
        let (dtype, narrow) = (steps.dtype, steps.draw(Data::Hostile, 0));
        let widen = |element| (reference::decode(dtype, element) as f32).to_ne_bytes();
        let expected: Vec<_> = narrow.bytes.chunks(dtype.size()).flat_map(widen).collect();
        let wide = steps.run(&[narrow], Finish::default(), false);
        assert_eq!(reference::first_wrong(F32, &expected, &wide.bytes), None, "{steps:?}");

        // Any f32 may arrive, signalling NaNs among them.
        let any = Values { is_wide: true, ..Steps { dtype: F32, ..steps }.draw(Data::Hostile, 1) };
        let mut expected = vec![0; steps.count * dtype.size()];
        for (from, to) in any.bytes.chunks(4).zip(expected.chunks_mut(dtype.size())) {
            reference::encode(dtype, reference::decode(F32, from), to);
        }
        steps.assert_eq(&steps.run(&[any], Finish::default(), true), &expected, "rounding");
    }
}

#[test]
fn a_lone_fp8_infinity_saturates() {
    for steps in Steps::all(2).filter(|steps| steps.dtype == DataType::F8E5M2) {
        let infinities = Values { bytes: vec![0x7c, 0xfc], is_wide: false };
        assert_eq!(steps.run(&[infinities], Finish::default(), true).bytes, [0x7b, 0xfb], "{steps:?}");
    }
}

#[test]
fn integers_divide_exactly_by_any_divisor() {
    use DataType::*;
    let integers = |steps: &Steps| steps.op == ReduceOp::Avg && !steps.dtype.is_float();
    for steps in Steps::all(300).filter(integers) {
        let (size, is_signed) = (steps.dtype.size(), matches!(steps.dtype, I8 | I16 | I32 | I64));
        let largest = (1i128 << (8 * size - usize::from(is_signed))) - 1;
        for divisor in [65, 127, 128, 255, 256, 257, 131_071, (1 << 20) - 1, 1 << 20] {
            // Either side of the largest multiples, where a float's quotient is nearest to being wrong.
            let near = |i: i128| ((largest / divisor - i / 6) * divisor + i % 3 - 1).clamp(0, largest);
            let totals = (0..300).map(|i| if is_signed && i % 2 == 1 { -near(i) } else { near(i) });
            let pack = |value: i128| value.to_le_bytes().into_iter().take(size);
            let input = Values { bytes: totals.clone().flat_map(pack).collect(), is_wide: false };
            let expected: Vec<_> = totals.map(|total| total / divisor).flat_map(pack).collect();
            steps.assert_eq(&steps.run(&[input], steps.finish(0, divisor as usize), true), &expected, "a quotient");
        }
    }
}
