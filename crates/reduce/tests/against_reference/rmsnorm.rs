//! The sum with a residual and the norm must give the reference's bits, with every instruction set.

use std::ptr;

use oxccl_core::DataType::{F8E4M3, F8E5M2};
use oxccl_core::{Call, Norm, ReduceOp};
use oxccl_reference::{self as reference, Data};

use crate::{GUARD, REDUCERS};

#[test]
fn every_length_of_token_and_type_of_output() {
    let lengths = (1..=70).chain([255, 256, 257, 777, 8192, 8192 + 300]);
    for (&dtype, hidden) in Norm::TYPES.iter().flat_map(|dtype| lengths.clone().map(move |hidden| (dtype, hidden))) {
        let draw = |data, seed: usize, tokens: usize| {
            let mut bytes = vec![0; tokens * hidden * dtype.size()];
            reference::fill(dtype, data, (100 * hidden + seed) as u64, &mut bytes);
            bytes
        };
        // A hostile element spoils its whole token, unless it is in the weight.
        let data = if hidden < 8 { Data::Hostile } else { Data::Ordinary };
        let inputs = Vec::from_iter((2..3 + hidden % 9).map(|seed| draw(data, seed, 2)));
        let (weight, residual) = (draw(Data::Hostile, 0, 1), (hidden % 4 > 0).then(|| draw(data, 1, 2)));
        let terms = Vec::from_iter(inputs.iter().map(Vec::as_slice));
        let sums = reference::reduce_with(dtype, ReduceOp::Sum, &terms, None, residual.as_deref());
        for (to, scale) in [(dtype, None), (F8E4M3, Some(0.01)), (F8E5M2, None)] {
            let normed = reference::rmsnorm(dtype, &sums, &weight, 1e-5, (to, scale));
            for &reducer in REDUCERS.iter() {
                let [mut kept, mut output] = [&sums, &normed].map(|expected| vec![GUARD; expected.len() + 64]);
                let norm = Norm::new(hidden, weight.as_ptr(), 1e-5, output.as_mut_ptr(), to);
                let norm = norm.with_scale(scale.as_ref().map_or(ptr::null(), ptr::from_ref));
                let call =
                    Call::all_reduce_rmsnorm(ptr::null(), (ptr::null(), kept.as_mut_ptr()), 2, dtype, norm).unwrap();
                let inputs = Vec::from_iter(terms.iter().map(|term| term.as_ptr()));
                // SAFETY: each buffer has room for its elements, and they are apart.
                unsafe {
                    let residual = residual.as_ref().map_or(ptr::null(), Vec::as_ptr);
                    reducer.add(dtype, &inputs, residual, call.recv, call.count);
                    reducer.normalize_in_place(&call);
                }
                for (dtype, expected, actual) in [(dtype, &sums, kept), (to, &normed, output)] {
                    let (actual, beyond) = actual.split_at(expected.len());
                    assert_eq!(reference::first_wrong(dtype, expected, actual), None, "{reducer:?}, {hidden} {dtype}");
                    assert_eq!(beyond, [GUARD; 64]);
                }
            }
        }
    }
}
