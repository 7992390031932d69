//! The reference against values derived from the rules, and its 16-bit conversions against the `half` crate.

use half::{bf16, f16};
use oxccl_core::DataType::{self, *};
use oxccl_core::ReduceOp::{self, *};
use oxccl_reference::{Data, count_wrong, decode, encode, fill, first_wrong, reduce, reduce_across, reduce_with};

const FLOATS: [DataType; 6] = [F16, F32, F64, Bf16, F8E4M3, F8E5M2];
const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;
const PLAIN: (Option<&[f64]>, Option<f64>) = (None, None);

fn bytes(dtype: DataType, value: f64) -> Vec<u8> {
    let mut out = vec![0; dtype.size()];
    encode(dtype, value, &mut out);
    out
}

/// Reduces one value from each rank.
#[track_caller]
fn check(dtype: DataType, op: ReduceOp, values: &[f64], expected: f64) {
    check_with(dtype, op, values, None, None, expected);
}

#[track_caller]
fn check_with(dtype: DataType, op: ReduceOp, values: &[f64], scales: Option<&[f64]>, bias: Option<f64>, expected: f64) {
    check_across((dtype, op), values, &vec![4; values.len()], (scales, bias), expected);
}

#[track_caller]
fn check_across(
    (dtype, op): (DataType, ReduceOp),
    values: &[f64],
    hosts: &[usize],
    (scales, bias): (Option<&[f64]>, Option<f64>),
    expected: f64,
) {
    let encoded = |values: &[f64]| values.iter().flat_map(|&value| bytes(dtype, value)).collect::<Vec<_>>();
    let (inputs, scales, bias) = (encoded(values), scales.map(encoded), bias.map(|bias| bytes(dtype, bias)));
    let inputs: Vec<_> = inputs.chunks(dtype.size()).collect();
    let scales: Option<Vec<_>> = scales.as_ref().map(|scales| scales.chunks(dtype.size()).collect());
    let actual = reduce_across(dtype, op, &inputs, hosts, scales.as_deref(), bias.as_deref());
    if hosts.iter().all(|&host| host == hosts[0]) {
        assert_eq!(actual, reduce_with(dtype, op, &inputs, scales.as_deref(), bias.as_deref()));
    }
    let actual = decode(dtype, &actual);
    let same = actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
    assert!(same, "{dtype} {op} of {values:?} on {hosts:?} gave {actual:?}, not {expected:?}");
}

#[test]
fn fnuz_has_one_zero_one_nan_and_a_bias_of_one_more() {
    let e4m3 = [(0x40, 1.0), (0x7f, 240.0), (0xff, -240.0), (0x01, 1.0 / 1024.0), (0x08, 1.0 / 128.0)];
    let e5m2 = [(0x40, 1.0), (0x7f, 57344.0), (0x7c, 32768.0), (0x01, 1.0 / 131_072.0), (0x84, -1.0 / 32768.0)];
    for (dtype, codes) in [(F8E4M3Fnuz, e4m3), (F8E5M2Fnuz, e5m2)] {
        for (bits, value) in codes {
            assert_eq!((decode(dtype, &[bits]), bytes(dtype, value)), (value, vec![bits]));
        }
        assert_eq!(Vec::from_iter((0..=255).filter(|&bits| !decode(dtype, &[bits]).is_finite())), [0x80]);
        assert_eq!([NAN, -0.0, -1e-9, INF, -1e9].map(|value| bytes(dtype, value)[0]), [0x80, 0, 0, 0x7f, 0xff]);
    }
}

#[test]
fn six_ranks_add_as_a_tree() {
    // In f32, big + 1 is a tie that rounds back to big, while big + 2 is exact.
    let big = 16_777_216.0;
    // ((big + 1) + (1 + 1)) + (1 + 1). From left to right it would be big.
    check(F32, Sum, &[big, 1.0, 1.0, 1.0, 1.0, 1.0], big + 4.0);
    // The second pair meets the first before it meets the third.
    check(F32, Sum, &[big, 0.0, 1.0, 0.0, 1.0, 0.0], big);
    // The split is after four, not three.
    check(F32, Sum, &[big, 0.0, 0.0, 1.0, 1.0, 0.0], big);
    check(F32, Sum, &[1.0, 1.0, big], big + 2.0);
    check(F64, Sum, &[big, 1.0], big + 1.0);
}

#[test]
fn each_hosts_ranks_add_first_and_then_the_hosts_by_their_lowest_ranks() {
    let big = 16_777_216.0;
    // (big + 0) + (1 + 1), where one host has (big + 1) + (0 + 1).
    check_across((F32, Sum), &[big, 1.0, 0.0, 1.0], &[7, 3, 7, 3], PLAIN, big + 2.0);
    check(F32, Sum, &[big, 1.0, 0.0, 1.0], big);
    // (1 + 1) + big. In the order of the labels it would be (big + 1) + 1.
    check_across((F32, Sum), &[1.0, 1.0, big], &[9, 5, 2], PLAIN, big + 2.0);
    // (big + 1) + 1. In the order of the highest ranks it would be (1 + 1) + big.
    check_across((F32, Sum), &[big, 1.0, 1.0, 0.0], &[0, 1, 2, 0], PLAIN, big);
    // Hosts form a tree too.
    check_across((F32, Sum), &[big, 1.0, 1.0, 1.0, 1.0, 1.0], &[0, 1, 2, 3, 4, 5], PLAIN, big + 4.0);
    // Only the whole sum of integers is divided, after it has wrapped to 44.
    check_across((U8, Avg), &[101.0, 100.0, 99.0], &[0, 1, 0], PLAIN, 14.0);
}

#[test]
fn each_hosts_partial_is_rounded() {
    // 257 is a tie that rounds to 256, twice.
    check_across((Bf16, Sum), &[256.0, 1.0, 1.0], &[0, 0, 1], PLAIN, 256.0);
    // The partials themselves add in f32.
    check_across((Bf16, Sum), &[256.0, 1.0, 1.0], &[0, 1, 2], PLAIN, 258.0);
    check_across((F16, Sum), &[65504.0, 65504.0, -65504.0], &[0, 0, 1], PLAIN, INF);
    check_across((F8E4M3, Sum), &[448.0, 448.0, -448.0], &[0, 0, 1], PLAIN, 0.0);
    // Even a lone rank's: 3 * 129 is a tie that rounds to 388, and an fp8 infinity saturates.
    check_across((Bf16, Sum), &[129.0, -384.0], &[0, 1], (Some(&[3.0, 1.0]), None), 4.0);
    check_with(Bf16, Sum, &[129.0, -384.0], Some(&[3.0, 1.0]), None, 3.0);
    assert_eq!(reduce_across(F8E5M2, Sum, &[&[0x7c], &[0xfb]], &[0, 1], None, None), [0]);
}

#[test]
fn partials_of_f16_and_fp8_averages_are_scaled_by_the_largest_host() {
    // A quarter of each partial: 49128 rounds to 49120, and with 16376 that makes 65496, which rounds up.
    check_across((F16, Avg), &[65504.0; 4], &[0, 0, 0, 1], PLAIN, 65504.0);
    check_across((F8E4M3, Avg), &[448.0; 3], &[0, 1, 1], PLAIN, 448.0);
    check_across((F8E5M2, Avg), &[57344.0; 3], &[0, 1, 1], PLAIN, 57344.0);
    // The price is that half of the smallest value rounds to zero.
    let tiny = 2f64.powi(-24);
    check_across((F16, Avg), &[tiny, tiny], &[0, 1], PLAIN, tiny);
    check_across((F16, Avg), &[tiny, 0.0, tiny], &[0, 0, 1], PLAIN, 0.0);
    check_across((F16, Avg), &[2.0 * tiny, 0.0, 2.0 * tiny], &[0, 0, 1], PLAIN, tiny);
    check_across((F16, Avg), &[2.0 * tiny, 0.0, 0.0, 2.0 * tiny], &[0, 0, 0, 1], PLAIN, 0.0);
    // Neither bf16 nor a sum is scaled.
    let least = 2f64.powi(-133);
    check_across((Bf16, Avg), &[least, 0.0, least], &[0, 0, 1], PLAIN, least);
    check_across((F16, Sum), &[tiny, 0.0, tiny], &[0, 0, 1], PLAIN, 2.0 * tiny);
}

#[test]
fn across_hosts_a_bias_meets_the_unrounded_total() {
    check_across((Bf16, Sum), &[256.0, 1.0], &[0, 1], (None, Some(1.0)), 258.0);
    // (2 + 4 + 6) / 3 + 1, with the partials halved on the way.
    check_across((F16, Avg), &[2.0, 4.0, 6.0], &[0, 1, 1], (None, Some(1.0)), 5.0);
}

#[test]
fn narrow_floats_combine_in_f32_and_round_once() {
    check(Bf16, Sum, &[256.0, 1.0, 1.0], 258.0);
    check(F16, Sum, &[2048.0, 1.0, 1.0], 2050.0);
    check(F16, Sum, &[65504.0, 65504.0, -65504.0], 65504.0);
    check(F16, Avg, &[65504.0, 65504.0], 65504.0);
    check(F8E4M3, Sum, &[448.0, 448.0, -448.0], 448.0);
    // No wider than f32, either.
    check(Bf16, Sum, &[16_777_216.0, 1.0, -16_777_216.0], 0.0);
}

#[test]
fn sixteen_bit_floats_overflow_to_infinity() {
    check(F16, Sum, &[65504.0, 15.0], 65504.0);
    check(F16, Sum, &[65504.0, 16.0], INF);
    check(Bf16, Sum, &[bf16::MIN.to_f64(), -(2f64.powi(119))], -INF);
}

#[test]
fn fp8_saturates_and_ties_go_to_even() {
    check(F8E4M3, Sum, &[448.0, 448.0], 448.0);
    check(F8E5M2, Prod, &[-57344.0, 2.0], -57344.0);
    check(F8E4M3, Sum, &[16.0, 1.0], 16.0);
    check(F8E4M3, Sum, &[18.0, 1.0], 20.0);
    check(F8E5M2, Sum, &[8.0, 1.0], 8.0);
    check(F8E5M2, Sum, &[10.0, 1.0], 12.0);
    check(F8E4M3, Avg, &[-1.0 / 512.0, 0.0], -0.0);
    check(F8E4M3, Avg, &[3.0 / 512.0, 0.0], 2.0 / 512.0);
    check(F8E4M3, Sum, &[NAN, 1.0], NAN);
    for &op in ReduceOp::NCCL {
        assert_eq!(reduce(F8E5M2, op, &[&[0x7c], &[0x7c]]), [0x7b], "{op} of infinities");
    }
    assert_eq!(reduce(F8E5M2, Sum, &[&[0x7c, 0xfd]]), [0x7c, 0xfd], "one input is not rounded");
}

#[test]
fn fp8_is_the_ocp_encoding() {
    for (bits, value) in [(0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0x78, 256.0), (0xfe, -448.0)] {
        assert_eq!(decode(F8E4M3, &[bits]), value);
        assert_eq!(bytes(F8E4M3, value), [bits]);
    }
    assert_eq!((0..=255).filter(|&bits| !decode(F8E4M3, &[bits]).is_finite()).collect::<Vec<_>>(), [0x7f, 0xff]);
    for bits in 0..=255 {
        let (value, top_of_f16) = (decode(F8E5M2, &[bits]), f16::from_bits(u16::from(bits) << 8).to_f64());
        assert!(value == top_of_f16 || (value.is_nan() && top_of_f16.is_nan()));
    }
}

#[test]
fn min_and_max_order_zeros_and_prefer_numbers() {
    for dtype in FLOATS {
        for (a, b, min, max) in
            [(0.0, -0.0, -0.0, 0.0), (NAN, -2.0, -2.0, -2.0), (NAN, NAN, NAN, NAN), (1.0, -2.0, -2.0, 1.0)]
        {
            for pair in [[a, b], [b, a]] {
                check(dtype, Min, &pair, min);
                check(dtype, Max, &pair, max);
            }
        }
        check(dtype, Sum, &[-0.0, -0.0, -0.0], -0.0);
    }
}

#[test]
fn avg_is_a_true_division() {
    assert_ne!(5.0f32 / 3.0, 5.0 * (1.0f32 / 3.0));
    check(F32, Avg, &[1.0, 2.0, 2.0], (5.0f32 / 3.0).into());
}

#[test]
fn integers_wrap_and_avg_rounds_toward_zero() {
    check(I8, Sum, &[127.0, 1.0], -128.0);
    check(U8, Prod, &[16.0, 17.0], 16.0);
    check(I32, Prod, &[65536.0, 32768.0], i32::MIN.into());
    check(U64, Sum, &[INF, 3.0], 2.0);
    check(I64, Avg, &[-3.0, -4.0], -3.0);
    check(I8, Avg, &[100.0, 100.0, 0.0], -18.0);
    check(U8, Avg, &[200.0, 101.0], 22.0);
    check(I8, Min, &[-1.0, 1.0], -1.0);
    check(U32, Max, &[u32::MAX.into(), 1.0], u32::MAX.into());
}

#[test]
fn each_input_is_multiplied_by_its_own_scalar_in_the_combining_width() {
    check_with(F64, Sum, &[1.0, 10.0, 100.0], Some(&[2.0, 3.0, -0.5]), None, -18.0);
    // 17 * 17 = 289 is no bf16, and 300 * 300 no f16.
    check_with(Bf16, Sum, &[17.0, 288.0], Some(&[17.0, -1.0]), None, 1.0);
    check_with(F16, Sum, &[300.0, 299.0], Some(&[300.0, -300.0]), None, 300.0);
    // 4097 * 4097 = 2^24 + 8193 rounds down by one in f32. A fused multiply-add would keep that one.
    check_with(F32, Sum, &[4097.0, 16_785_408.0], Some(&[4097.0, -1.0]), None, 0.0);
    check_with(I8, Sum, &[100.0, -3.0], Some(&[3.0, 5.0]), None, 29.0);
    check_with(F8E4M3, Sum, &[448.0], Some(&[2.0]), None, 448.0);
}

#[test]
fn a_bias_is_added_last_and_before_the_rounding() {
    // Rounded first, 257 would be 256, and stay so.
    check_with(Bf16, Sum, &[256.0, 1.0], None, Some(1.0), 258.0);
    check_with(F32, Sum, &[1.0, 1.0], None, Some(16_777_216.0), 16_777_218.0);
    check_with(F32, Avg, &[1.0, 3.0], None, Some(10.0), 12.0);
    check_with(F32, Prod, &[2.0, 3.0], None, Some(1.0), 7.0);
    check_with(F16, Min, &[NAN, 3.0], None, Some(1.0), 4.0);
    check_with(F32, Sum, &[1.0, 1.0], Some(&[2.0, 3.0]), Some(1.0), 6.0);
    check_with(I32, Avg, &[-3.0, -4.0], None, Some(4.0), 1.0);
    check_with(U8, Max, &[200.0, 7.0], None, Some(100.0), 44.0);
    check_with(F64, Avg, &[5.0], None, Some(0.5), 5.5);
    check_with(F8E5M2, Sum, &[57344.0], None, Some(57344.0), 57344.0);
}

#[test]
fn conversions_agree_with_half() {
    for bits in 0..=u16::MAX {
        for (dtype, value) in [(F16, f16::from_bits(bits).to_f64()), (Bf16, bf16::from_bits(bits).to_f64())] {
            let ours = decode(dtype, &bits.to_ne_bytes());
            assert!(ours.to_bits() == value.to_bits() || (ours.is_nan() && value.is_nan()));
        }
        // Both formats' ties, and their neighbours.
        for low in [0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001] {
            let value = f32::from_bits(u32::from(bits) << 16 | low);
            assert_eq!(count_wrong(F16, &f16::from_f32(value).to_ne_bytes(), &bytes(F16, value.into())), 0);
            assert_eq!(count_wrong(Bf16, &bf16::from_f32(value).to_ne_bytes(), &bytes(Bf16, value.into())), 0);
            assert_eq!(count_wrong(F32, &value.to_ne_bytes(), &bytes(F32, value.into())), 0);
        }
    }
}

#[test]
fn only_nans_may_differ() {
    let (expected, actual) = ([0x7f, 0x00, 0x38, 0x7f], [0xff, 0x80, 0x38, 0x7e]);
    assert_eq!((count_wrong(F8E4M3, &expected, &actual), first_wrong(F8E4M3, &expected, &actual)), (2, Some(1)));
    assert_eq!((count_wrong(U8, &expected, &actual), first_wrong(U8, &expected, &actual)), (3, Some(0)));
    assert_eq!(first_wrong(F16, &[1, 2, 3, 4], &[1, 2, 3, 5]), Some(1));
    assert_eq!(first_wrong(F16, &expected, &expected), None);
}

#[test]
fn data_is_as_described() {
    let draw = |dtype: DataType, data, seed| {
        let mut out = vec![0; 4096 * dtype.size()];
        fill(dtype, data, seed, &mut out);
        out.chunks(dtype.size()).map(|element| decode(dtype, element)).collect::<Vec<_>>()
    };
    for &dtype in DataType::NCCL {
        let values = draw(dtype, Data::Ordinary, 1);
        assert_eq!(values, draw(dtype, Data::Ordinary, 1));
        assert_ne!(values, draw(dtype, Data::Ordinary, 2));
        assert!(values.iter().all(|value| value.is_finite() && *value != 0.0));
        assert_eq!(values.iter().any(|value| *value < 0.0), ![U8, U32, U64].contains(&dtype));
    }
    for dtype in FLOATS {
        assert!(draw(dtype, Data::Ordinary, 1).iter().all(|value| (0.5..2.0).contains(&value.abs())));
        let values = draw(dtype, Data::Hostile, 1);
        assert!(values.iter().any(|value| value.is_nan()));
        assert!(values.iter().any(|value| *value == 0.0 && value.is_sign_negative()));
        assert_eq!(values.contains(&-INF), dtype != F8E4M3);
    }
}

#[test]
fn what_nccl_lacks() {
    check(I16, Sum, &[32767.0, 1.0], -32768.0);
    check(I16, Avg, &[-4.0, 1.0], -1.0);
    check(I16, Min, &[-1.0, 1.0], -1.0);
    check(U16, Max, &[65535.0, 1.0], 65535.0);
    check(I32, And, &[-1.0, 12.0, 10.0], 8.0);
    check(U8, Or, &[12.0, 10.0], 14.0);
    check(I64, Xor, &[-1.0, 12.0, 10.0], -7.0);
    let (any, all, odd) = ([0, 1, 1, 1], [0, 0, 0, 1], [0, 1, 1, 0]);
    for (op, expected) in [(Sum, any), (Max, any), (Or, any), (Prod, all), (Min, all), (And, all), (Xor, odd)] {
        assert_eq!(reduce(DataType::Bool, op, &[&[0, 0, 1, 2], &[0, 255, 0, 4]]), expected, "{op}");
    }
}
