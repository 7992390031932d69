//! The reduction of all ranks, an element at a time.

use std::collections::HashMap;
use std::ops::{Add, Div, Mul};

use oxccl_core::{DataType, ReduceOp};

use crate::element::{Kind, count, integer, kind, read, write};

/// What ranks on one host must get from reducing `inputs`, which are in rank order. One input comes back unchanged.
///
/// # Panics
/// If there are no inputs, or their lengths differ.
pub fn reduce(dtype: DataType, op: ReduceOp, inputs: &[&[u8]]) -> Vec<u8> {
    reduce_with(dtype, op, inputs, None, None)
}

/// [`reduce`], with each input first multiplied by its rank's one element of `scales`, and `bias` added to the result
/// before it is rounded. With either of them, even a single input is rounded.
///
/// # Panics
/// As [`reduce`] does, and unless there is one scale for each input, and the bias is as long as an input.
pub fn reduce_with(
    dtype: DataType,
    op: ReduceOp,
    inputs: &[&[u8]],
    scales: Option<&[&[u8]]>,
    bias: Option<&[u8]>,
) -> Vec<u8> {
    reduce_across(dtype, op, inputs, &vec![0; inputs.len()], scales, bias)
}

/// [`reduce_with`] for ranks on any hosts. `hosts` has a label for each rank, equal for those that share a host.
///
/// Each host's ranks are combined and rounded, even a lone one, and then the hosts, in the order of their lowest ranks.
///
/// # Panics
/// As [`reduce_with`] does, and unless there is one label for each input.
pub fn reduce_across(
    dtype: DataType,
    op: ReduceOp,
    inputs: &[&[u8]],
    hosts: &[usize],
    scales: Option<&[&[u8]]>,
    bias: Option<&[u8]>,
) -> Vec<u8> {
    let mut result = inputs.first().expect("a reduction needs an input").to_vec();
    assert!(inputs.iter().chain(&bias).all(|input| input.len() == result.len()), "the inputs differ in length");
    assert!(scales.is_none_or(|scales| scales.len() == inputs.len()), "each input needs one scale");
    assert_eq!(hosts.len(), inputs.len(), "each input needs one host");
    if inputs.len() == 1 && scales.is_none() && bias.is_none() {
        return result;
    }
    let hosts = ranks_by_host(hosts);
    let shrinks = op == ReduceOp::Avg && (dtype == DataType::F16 || dtype.is_fp8());
    let largest = hosts.iter().map(Vec::len).max().unwrap();
    let order = Order { op, hosts, headroom: if shrinks { largest.next_power_of_two() as f32 } else { 1.0 } };
    let mut terms: Vec<_> = (0..inputs.len())
        .map(|rank| Term { bits: 0, scale: scales.map(|scales| read(dtype, scales[rank], 0)) })
        .collect();
    for index in 0..count(dtype, &result) {
        for (term, input) in terms.iter_mut().zip(inputs) {
            term.bits = read(dtype, input, index);
        }
        let bias = bias.map(|bias| read(dtype, bias, index));
        let bits = match kind(dtype) {
            Kind::Signed | Kind::Unsigned => integers(dtype, op, &terms).wrapping_add(bias.unwrap_or(0)),
            Kind::Bool => truths(op, &terms).into(),
            Kind::Float(_) if dtype == DataType::F64 => order.floats(&terms, bias, f64::from_bits, |x| x).to_bits(),
            Kind::Float(_) if dtype == DataType::F32 => {
                order.floats(&terms, bias, |bits| f32::from_bits(bits as u32), |x| x).to_bits().into()
            }
            Kind::Float(format) => {
                let widen = |bits| format.value(bits) as f32;
                format.round(order.floats(&terms, bias, widen, |x| widen(format.round(x.into()))).into())
            }
        };
        write(dtype, &mut result, index, bits);
    }
    result
}

/// The ranks of each host, with the hosts in the order of their lowest ranks.
fn ranks_by_host(labels: &[usize]) -> Vec<Vec<usize>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for (rank, label) in labels.iter().enumerate() {
        hosts.entry(label).or_default().push(rank);
    }
    let mut hosts: Vec<_> = hosts.into_values().collect();
    hosts.sort_by_key(|ranks| ranks[0]);
    hosts
}

/// The bits of one rank's element, and of the scalar that multiplies it.
#[derive(Clone, Copy)]
struct Term {
    bits: u64,
    scale: Option<u64>,
}

/// Wrapping at 64 bits leaves the same low bits as wrapping in the element type, and the order does not matter.
fn integers(dtype: DataType, op: ReduceOp, terms: &[Term]) -> u64 {
    let all = terms.iter().map(|term| term.bits.wrapping_mul(term.scale.unwrap_or(1)));
    match op {
        ReduceOp::Sum => all.fold(0, u64::wrapping_add),
        ReduceOp::Prod => all.fold(1, u64::wrapping_mul),
        ReduceOp::Max => all.max_by_key(|&bits| integer(dtype, bits)).unwrap(),
        ReduceOp::Min => all.min_by_key(|&bits| integer(dtype, bits)).unwrap(),
        ReduceOp::Avg => (integer(dtype, all.fold(0, u64::wrapping_add)) / terms.len() as i128) as u64,
        ReduceOp::And => all.fold(u64::MAX, |a, b| a & b),
        ReduceOp::Or => all.fold(0, |a, b| a | b),
        ReduceOp::Xor => all.fold(0, |a, b| a ^ b),
        _ => unimplemented!("the reference lacks {op}"),
    }
}

fn truths(op: ReduceOp, terms: &[Term]) -> bool {
    let trues = terms.iter().filter(|term| term.bits != 0).count();
    match op {
        ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => trues > 0,
        ReduceOp::Prod | ReduceOp::Min | ReduceOp::And => trues == terms.len(),
        ReduceOp::Xor => trues % 2 == 1,
        _ => unimplemented!("truth values have no {op}"),
    }
}

/// How floats are combined.
struct Order {
    op: ReduceOp,
    hosts: Vec<Vec<usize>>,
    /// The power of two by which a host's result is divided before it is rounded, and the total is multiplied.
    headroom: f32,
}

impl Order {
    /// Combines in the width of `T`. `round` gives the nearest value of the element type.
    fn floats<T>(&self, terms: &[Term], bias: Option<u64>, widen: impl Fn(u64) -> T, round: impl Fn(T) -> T) -> T
    where
        T: Copy + Add<Output = T> + Mul<Output = T> + Div<Output = T> + From<f32> + Into<f64>,
    {
        let combine = |a: T, b: T| match self.op {
            ReduceOp::Sum | ReduceOp::Avg => a + b,
            ReduceOp::Prod => a * b,
            ReduceOp::Max if a.into().is_nan() || below(a.into(), b.into()) => b,
            ReduceOp::Min if a.into().is_nan() || below(b.into(), a.into()) => b,
            ReduceOp::Max | ReduceOp::Min => a,
            op => unimplemented!("the reference lacks {op}"),
        };
        let value = |&rank: &usize| {
            let Term { bits, scale } = terms[rank];
            scale.map_or(widen(bits), |scale| widen(bits) * widen(scale))
        };
        let headroom = T::from(self.headroom);
        let partial = |ranks: &Vec<usize>| round(tree(ranks, &value, &combine) / headroom);
        let mut total = match &self.hosts[..] {
            [only] => tree(only, &value, &combine),
            hosts => tree(hosts, &partial, &combine) * headroom,
        };
        if self.op == ReduceOp::Avg {
            total = total / T::from(terms.len() as f32);
        }
        bias.map_or(total, |bias| total + widen(bias))
    }
}

/// `a < b`, with -0 below +0.
fn below(a: f64, b: f64) -> bool {
    a < b || (a == b && a.is_sign_negative() && b.is_sign_positive())
}

/// Splits after the largest power of two below the length, and combines each part by the same rule.
fn tree<L, T>(terms: &[L], value: &impl Fn(&L) -> T, combine: &impl Fn(T, T) -> T) -> T {
    if let [only] = terms {
        return value(only);
    }
    let (left, right) = terms.split_at(1 << (terms.len() - 1).ilog2());
    combine(tree(left, value, combine), tree(right, value, combine))
}
