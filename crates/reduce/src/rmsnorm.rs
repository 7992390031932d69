//! The two halves of an all-reduce with RMSNorm: a sum with a residual, and the normalisation of one token.
//!
//! A token's squares are added in runs of 256, each folded in half until one number is left. All folds but the last few
//! add whole vectors, whatever their width. As in `kernel`, the kernels must be inlined.

use std::{array, ptr};

use oxccl_core::{Call, DataType, MAX_LOCAL_RANKS, Norm};

use crate::Reducer;
use crate::float_mode::DefaultFloatMode;
use crate::format::{E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, Format};
use crate::kernel::{self, load, store};
use crate::vector::Vector;

/// One token of a call that has a norm.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    /// Its place in the call's buffers.
    pub index: usize,
    /// Where its sum is, with the residual added. From there it is copied to the call's `recv`.
    pub sum: *const u8,
    /// A token's worth of memory at each of these is fetched into the cache meanwhile. They may be null.
    pub ahead: [*const u8; 3],
}

/// What an instruction set's one entry point does.
pub enum Task<'a> {
    Add { inputs: &'a [*const u8], residual: *const u8, output: *mut u8, bytes: usize },
    Normalize { call: &'a Call, norm: &'a Norm, token: Token },
}

impl Reducer {
    /// Adds `count` elements of `inputs` as [`Self::reduce`] does, and then `residual`, unless that is null.
    ///
    /// # Safety
    /// As for [`Self::reduce`], with a residual counting as an input.
    ///
    /// # Panics
    /// Unless there are 1 to 64 inputs, and a norm takes the type.
    pub unsafe fn add(self, dtype: DataType, inputs: &[*const u8], residual: *const u8, output: *mut u8, count: usize) {
        assert!((1..=MAX_LOCAL_RANKS).contains(&inputs.len()), "a reduction takes 1 to 64 inputs");
        // SAFETY: the caller's promise.
        unsafe { self.run_task(dtype, &Task::Add { inputs, residual, output, bytes: count * dtype.size() }) }
    }

    /// Writes one token of both of the outputs of `call`.
    ///
    /// # Safety
    /// `call` has passed [`Call::validate`], and its buffers are host memory that nothing else uses meanwhile. The
    /// token is one of its own, and its sum is readable, and is its place in `recv` or overlaps no output.
    ///
    /// # Panics
    /// If the call has no norm.
    pub unsafe fn normalize(self, call: &Call, token: Token) {
        let norm = call.norm.as_ref().expect("the call has a norm");
        // SAFETY: the caller's promise.
        unsafe { self.run_task(call.dtype, &Task::Normalize { call, norm, token }) }
    }

    /// All of `call` for a rank that is alone, in one pass over memory.
    ///
    /// # Safety
    /// As for [`Self::normalize`].
    pub unsafe fn add_and_normalize(self, call: &Call) {
        let hidden = call.norm.as_ref().expect("the call has a norm").hidden;
        let bytes = hidden * call.dtype.size();
        for index in 0..call.count / hidden {
            let of = |buffer: *const u8, index: usize| {
                let exists = !buffer.is_null() && index * hidden < call.count;
                if exists { buffer.wrapping_add(index * bytes) } else { ptr::null() }
            };
            let sum = call.recv.wrapping_add(index * bytes);
            // SAFETY: the caller's promise. Buffers overlap wholly or not at all.
            unsafe {
                if call.send != call.recv || !call.bias.is_null() {
                    self.add(call.dtype, &[of(call.send, index)], of(call.bias, index), sum, hidden);
                }
                self.normalize(
                    call,
                    Token { index, sum, ahead: [call.send, call.bias, call.recv].map(|it| of(it, index + 1)) },
                );
            }
        }
    }

    /// The rest of `call`, once its `recv` has the sum with the residual.
    ///
    /// # Safety
    /// As for [`Self::normalize`].
    pub unsafe fn normalize_in_place(self, call: &Call) {
        let mut rest = *call;
        (rest.send, rest.bias) = (call.recv, ptr::null());
        // SAFETY: the caller's promise.
        unsafe { self.add_and_normalize(&rest) }
    }

    #[inline]
    unsafe fn run_task(self, dtype: DataType, task: &Task) {
        let kernel = self.table[dtype as usize].rmsnorm.expect("a norm takes the type");
        let _mode = DefaultFloatMode::enter();
        // SAFETY: `new` found the table's instruction set on this processor, and the caller vouches for the memory.
        unsafe { kernel(task) }
    }
}

/// # Safety
/// The processor must support `V`, and the task must meet the contract of the method that made it.
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format<K>, const K: usize>(task: &Task) {
    // SAFETY: the caller's promise.
    unsafe {
        match *task {
            // With a known number of inputs, the pointers stay in registers and the tree has no branches.
            Task::Add { inputs: &[only], residual, output, bytes } => add::<V, F, K>(&[only], residual, output, bytes),
            Task::Add { inputs: &[a, b], residual, output, bytes } => add::<V, F, K>(&[a, b], residual, output, bytes),
            Task::Add { inputs, residual, output, bytes } => add::<V, F, K>(inputs, residual, output, bytes),
            Task::Normalize { call, norm, token } => normalize::<V, F, K>(call, norm, token),
        }
    }
}

/// Does `step(at, short)` for each `width` of `bytes`, where `short` is what the last has if it is not whole.
#[inline(always)]
fn in_steps(bytes: usize, width: usize, mut step: impl FnMut(usize, Option<usize>)) {
    let (mut at, end) = (0, bytes - bytes % width);
    while at < end {
        step(at, None);
        at += width;
    }
    if end < bytes {
        step(end, Some(bytes - end));
    }
}

#[inline(always)]
unsafe fn add<V: Vector, F: Format<K>, const K: usize>(
    inputs: &[*const u8],
    residual: *const u8,
    output: *mut u8,
    bytes: usize,
) {
    in_steps(
        bytes,
        V::BYTES,
        #[inline(always)]
        // SAFETY: the bytes lie within each buffer, and `tree` asks only for inputs that exist.
        |at, short| unsafe {
            let mut total = kernel::tree::<V, K, 4>(
                inputs.len(),
                #[inline(always)]
                |rank| F::widen(load(inputs.get_unchecked(rank).add(at), short)),
                #[inline(always)]
                |left, right| left.add_f32(right),
            );
            if !residual.is_null() {
                let residual = F::widen::<V>(load(residual.add(at), short));
                for_parts!(part in K => total[part] = total[part].add_f32(residual[part]));
            }
            store(F::narrow(total), output.add(at), short);
        },
    );
}

#[inline(always)]
unsafe fn normalize<V: Vector, F: Format<K>, const K: usize>(call: &Call, norm: &Norm, token: Token) {
    let (Norm { hidden, weight, epsilon, output_type, .. }, Token { index, sum, ahead }) = (*norm, token);
    let (bytes, kept) = (hidden * F::BYTES, call.recv.wrapping_add(index * hidden * F::BYTES));
    let output = norm.output.wrapping_add(index * hidden * output_type.size());
    // SAFETY: the token lies within each buffer. A step's loads precede its stores, so the output may be the sum.
    unsafe {
        let copy = Some(kept).filter(|&kept| kept != output && kept.cast_const() != sum);
        let mean = sum_of_squares::<V, F, K>(sum, bytes, copy) / hidden as f32;
        let factor = V::load_short(sum, 0).splat(1.0 / (mean + epsilon).sqrt());
        let ahead = ahead.map(|it| if it.is_null() { sum } else { it });
        macro_rules! normalized {
            ($at:expr, $short:expr) => {{
                let (at, short) = ($at, $short);
                let (mut values, weights) =
                    (F::widen::<V>(load(sum.wrapping_add(at), short)), F::widen(load(weight.wrapping_add(at), short)));
                for_parts!(part in K => values[part] = values[part].mul_f32(factor).mul_f32(weights[part]));
                values
            }};
        }
        if output_type == call.dtype {
            return in_steps(
                bytes,
                V::BYTES,
                #[inline(always)]
                |at, short| {
                    prefetch(ahead, at);
                    store(F::narrow(normalized!(at, short)), output.add(at), short);
                },
            );
        }
        let inverse = factor.splat(if norm.scale.is_null() { 1.0 } else { 1.0 / norm.scale.read() });
        in_steps(
            hidden,
            V::BYTES,
            #[inline(always)]
            |first, short| {
                // A vector of fp8 has the elements of as many vectors as an element has bytes.
                let mut values = [factor; 4];
                for nth in 0..F::BYTES {
                    let at = first * F::BYTES + nth * V::BYTES;
                    let left = short.map(|_| bytes.saturating_sub(at)).filter(|&left| left < V::BYTES);
                    prefetch(ahead, at);
                    let parts = F::in_order(normalized!(at, left));
                    for_parts!(part in K => values[nth * K + part] = parts[part].mul_f32(inverse));
                }
                let values = E4M3::arrange(values);
                let codes = match output_type {
                    DataType::F8E4M3 => E4M3::narrow(values),
                    DataType::F8E5M2 => E5M2::narrow(values),
                    DataType::F8E4M3Fnuz => E4M3Fnuz::narrow(values),
                    _ => E5M2Fnuz::narrow(values),
                };
                store(codes, output.add(first), short);
            },
        );
    }
}

/// Of the elements in the `bytes` at `token`, which it also writes to `copy`.
#[inline(always)]
unsafe fn sum_of_squares<V: Vector, F: Format<K>, const K: usize>(
    token: *const u8,
    bytes: usize,
    copy: Option<*mut u8>,
) -> f32 {
    let mut partials = [0.0; Norm::PARTIALS];
    in_steps(
        bytes,
        Norm::RUN * F::BYTES,
        #[inline(always)]
        // SAFETY: the run lies within the token, or is a copy of what there is of it.
        |at, short| unsafe {
            let (run, copy) = (token.add(at), copy.map(|copy| copy.add(at)));
            let partial = &mut partials[at / (Norm::RUN * F::BYTES) % Norm::PARTIALS];
            let Some(short) = short else { return *partial += fold_run::<V, F, K>(run, copy) };
            let mut filled = [0f32; Norm::RUN];
            run.copy_to_nonoverlapping(filled.as_mut_ptr().cast(), short);
            copy.inspect(|&copy| run.copy_to_nonoverlapping(copy, short));
            *partial += fold_run::<V, F, K>(filled.as_ptr().cast(), None);
        },
    );
    fold(partials, Norm::PARTIALS)
}

/// Of the first `len` values, a power of two.
#[inline(always)]
fn fold(mut values: [f32; 32], len: usize) -> f32 {
    macro_rules! fold_to {
        ($($half:literal)*) => {$(
            if $half < len {
                (0..$half).for_each(|at| values[at] += values[at + $half]);
            }
        )*};
    }
    fold_to!(16 8 4 2 1);
    values[0]
}

#[inline(always)]
unsafe fn fold_run<V: Vector, F: Format<K>, const K: usize>(run: *const u8, copy: Option<*mut u8>) -> f32 {
    /// The elements that are left after three folds.
    const EIGHTH: usize = Norm::RUN / 8;
    let vectors = EIGHTH * F::BYTES / V::BYTES;
    // SAFETY: the caller vouches for the instruction set.
    let mut left = [[unsafe { V::load_short(run, 0) }; K]; 8];
    for (nth, left) in left.iter_mut().enumerate().take(vectors) {
        *left = kernel::tree::<V, K, 8>(
            8,
            #[inline(always)]
            |leaf| {
                // Neighbours in the tree are half a run apart.
                let at = [0, 4, 2, 6, 1, 5, 3, 7][leaf] * EIGHTH * F::BYTES + nth * V::BYTES;
                // SAFETY: the vector lies within the run and its copy.
                let mut values = unsafe {
                    let elements = V::load(run.add(at));
                    if let Some(copy) = copy {
                        elements.store(copy.add(at));
                    }
                    F::widen(elements)
                };
                for_parts!(part in K => values[part] = values[part].mul_f32(values[part]));
                values
            },
            #[inline(always)]
            |left, right| left.add_f32(right),
        );
    }
    for half in [4, 2, 1].into_iter().filter(|&half| half < vectors) {
        for nth in 0..half {
            for_parts!(part in K => left[nth][part] = left[nth][part].add_f32(left[nth + half][part]));
        }
    }
    let (parts, lanes) = (F::in_order(left[0]), V::BYTES / size_of::<f32>());
    let last = if K == 1 { parts[0] } else { parts[0].add_f32(parts[K - 1]) };
    fold(array::from_fn(|lane| last.lanes()[lane % lanes]), lanes)
}

/// Asks for the lines `at` bytes from each of `starts`. No address can fault.
#[inline(always)]
fn prefetch(starts: [*const u8; 3], at: usize) {
    for address in starts.map(|start| start.wrapping_add(at)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it is a hint, which every x86-64 takes.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: it is a hint, which every AArch64 takes.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        }
        let _ = address;
    }
}
