//! Every instruction set that this processor has, bit for bit against the reference.

mod mixed;
mod rmsnorm;

use std::io::{Write, stderr};
use std::sync::LazyLock;

use oxccl_core::{DataType, ErrorKind, ReduceOp, Simd};
use oxccl_reduce::{Adjustments, Reducer};
use oxccl_reference::{self as reference, Data};

/// Best first.
const INSTRUCTION_SETS: [Simd; 4] = [Simd::Avx512, Simd::Avx2, Simd::Neon, Simd::Portable];
const GUARD: u8 = 0xa5;

static REDUCERS: LazyLock<Vec<Reducer>> = LazyLock::new(|| {
    #[expect(clippy::explicit_write, reason = "the harness hides `eprintln!` when a test passes")]
    let skip = |error: &_| writeln!(stderr(), "skipped: {error}").unwrap();
    INSTRUCTION_SETS.into_iter().filter_map(|simd| Reducer::new(Some(simd)).inspect_err(skip).ok()).collect()
});

/// A reduction and its result.
struct Case {
    dtype: DataType,
    op: ReduceOp,
    inputs: Vec<Vec<u8>>,
    expected: Vec<u8>,
    streams: bool,
}

impl Case {
    fn new(dtype: DataType, op: ReduceOp, inputs: Vec<Vec<u8>>) -> Self {
        let mut expected = reference::reduce(dtype, op, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());
        for element in expected.chunks_mut(dtype.size()).filter(|element| reference::decode(dtype, element).is_nan()) {
            element.fill(0xff);
            element[dtype.size() - 1] = if dtype.name().ends_with("fnuz") { 0x80 } else { 0x7f };
        }
        Self { dtype, op, inputs, expected, streams: false }
    }

    fn random(dtype: DataType, op: ReduceOp, data: Data, n: usize, count: usize) -> Self {
        let input = |rank| {
            let mut bytes = vec![0; count * dtype.size()];
            reference::fill(dtype, data, ((count * 65 + n) * 65 + rank) as u64, &mut bytes);
            bytes
        };
        Self::new(dtype, op, (0..n).map(input).collect())
    }

    fn check(&self) {
        self.check_placed(0, &[self.inputs.len()], |call| call());
    }

    /// Lays out the inputs and two spare buffers between guard bytes, buffer `i` starting `skew * (i + 1)` elements
    /// past a cache line. Writes to the buffers numbered in `outputs`, from within `around`, and checks every byte.
    fn check_placed(&self, skew: usize, outputs: &[usize], around: impl Fn(&dyn Fn())) {
        let Self { dtype, op, inputs, expected, .. } = self;
        let (n, bytes) = (inputs.len(), expected.len());
        let stride = bytes.next_multiple_of(64) + 128;
        for reducer in REDUCERS.iter() {
            let mut arena = vec![GUARD; (n + 2) * stride + 128];
            let first = 64 + arena.as_ptr().addr().wrapping_neg() % 64;
            let start = |buffer: usize| first + buffer * stride + skew * (buffer + 1) * dtype.size() % 64;
            for (rank, input) in inputs.iter().enumerate() {
                arena[start(rank)..][..bytes].copy_from_slice(input);
            }
            let mut wanted = arena.clone();
            for &buffer in outputs {
                wanted[start(buffer)..][..bytes].copy_from_slice(expected);
            }

            let base = arena.as_mut_ptr();
            let from: Vec<_> = (0..n).map(|rank| base.wrapping_add(start(rank)).cast_const()).collect();
            let to: Vec<_> = outputs.iter().map(|&buffer| base.wrapping_add(start(buffer))).collect();
            // SAFETY: the buffers lie within the arena, and any two are the same or apart.
            around(&|| unsafe {
                match to[..] {
                    [output] if self.streams => {
                        reducer.reduce_streaming((*dtype, *op), &from, output, bytes / dtype.size())
                    }
                    _ => reducer.reduce(*dtype, *op, &from, &to, bytes / dtype.size()),
                }
            });

            if arena != wanted {
                let at = arena.iter().zip(&wanted).position(|(a, b)| a != b).unwrap();
                let buffer = at.saturating_sub(first) / stride;
                panic!(
                    "{reducer:?}, {dtype} {op} of {n} x {bytes} bytes, skew {skew}, into {outputs:?}: \
                     byte {} of buffer {buffer} is {:#x}, not {:#x}",
                    at as isize - start(buffer) as isize,
                    arena[at],
                    wanted[at]
                );
            }
        }
    }
}

fn kernels() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let pairs = DataType::ALL.iter().flat_map(|&dtype| ReduceOp::ALL.iter().map(move |&op| (dtype, op)));
    // All integers share the bitwise kernels.
    let stands_for_all = |dtype| matches!(dtype, DataType::I16 | DataType::Bool);
    pairs.filter(move |&(dtype, op)| op.takes(dtype) && (op.is_arithmetic(dtype) || stands_for_all(dtype)))
}

#[test]
fn the_best_is_the_default_and_a_missing_one_is_refused() {
    assert_eq!(Reducer::new(None).unwrap().simd(), REDUCERS[0].simd());
    let foreign = if cfg!(target_arch = "aarch64") { Simd::Avx2 } else { Simd::Neon };
    let error = Reducer::new(Some(foreign)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidUsage);
    assert!(error.message().contains("OXCCL_SIMD"));
}

#[test]
fn every_number_of_inputs() {
    for (dtype, op) in kernels() {
        for n in 2..=64 {
            for data in [Data::Ordinary, Data::Hostile] {
                Case::random(dtype, op, data, n, if n <= 9 { 2051 } else { 131 }).check();
            }
        }
    }
}

#[test]
fn every_tail() {
    for (dtype, op) in kernels() {
        for count in 0..=130 / dtype.size() {
            for n in [2, 3, 4, 8, 9] {
                Case::random(dtype, op, Data::Hostile, n, count).check_placed(count, &[n, 1], |call| call());
            }
        }
    }
}

#[test]
fn a_streamed_output_is_the_same_at_every_alignment() {
    for (dtype, op) in kernels().filter(|(dtype, _)| matches!(dtype, DataType::F32 | DataType::Bf16 | DataType::F16)) {
        for (n, bytes) in [(2, 200), (2, 2200), (3, 2200)] {
            let case = Case { streams: true, ..Case::random(dtype, op, Data::Hostile, n, bytes / dtype.size()) };
            (0..64 / dtype.size()).for_each(|skew| case.check_placed(skew, &[n], |call| call()));
        }
    }
}

#[test]
fn every_alignment_and_aliasing() {
    for (dtype, op) in kernels() {
        for n in [2, 4, 5, 8, 17] {
            // Long enough that the first step aligns the stores.
            let case = Case::random(dtype, op, Data::Hostile, n, 2200 / dtype.size());
            for skew in 0..64 / dtype.size() {
                for outputs in [&[0][..], &[n - 1, 0], &[n, n + 1], &[n, 1]] {
                    case.check_placed(skew, outputs, |call| call());
                }
            }
        }
    }
}

#[test]
fn scales_and_biases() {
    let kernels = kernels().filter(|&(dtype, op)| op.is_arithmetic(dtype));
    for ((dtype, op), n) in kernels.flat_map(|kernel| [1, 2, 3, 6, 64].map(|n| (kernel, n))) {
        for (data, count) in [(Data::Ordinary, 131), (Data::Hostile, 197), (Data::Hostile, 1)] {
            let draw = |count: usize, seed: usize| {
                let mut bytes = vec![0; count * dtype.size()];
                reference::fill(dtype, data, seed as u64, &mut bytes);
                bytes
            };
            let (inputs, scalars, bias) = (draw(n * count, 1), draw(n, 2), draw(count, 3));
            let inputs: Vec<_> = inputs.chunks(bias.len()).collect();
            let scalars: Vec<_> = scalars.chunks(dtype.size()).collect();
            let padded = |scalar: &&[u8]| std::array::from_fn(|index| scalar.get(index).copied().unwrap_or(0));
            let scales: Vec<[u8; 8]> = scalars.iter().map(padded).collect();
            let from: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();

            for (scaled, biased) in [(true, false), (false, true), (true, true)] {
                let (scalars, bias) = (scaled.then_some(&scalars[..]), biased.then_some(&bias[..]));
                let expected = reference::reduce_with(dtype, op, &inputs, scalars, bias);
                for reducer in REDUCERS.iter() {
                    // The first output starts as the bias, and the second ends in guard bytes.
                    let (mut first, mut second) = (draw(count, 3), vec![GUARD; expected.len() + 64]);
                    let to = [first.as_mut_ptr(), second.as_mut_ptr()];
                    let bias = if biased { to[0].cast_const() } else { std::ptr::null() };
                    let adjustments = Adjustments { scales: scaled.then_some(&scales), bias };
                    // SAFETY: every buffer holds `count` elements, and any two are the same or apart.
                    unsafe { reducer.reduce_adjusted((dtype, op), &from, adjustments, &to, count) };
                    let case = format!("{reducer:?}, {dtype} {op} of {n} x {count}, {adjustments:?}");
                    assert_eq!(reference::first_wrong(dtype, &expected, &first), None, "{case}");
                    assert_eq!(second, [first, vec![GUARD; 64]].concat(), "{case}");
                }
            }
        }
    }
}

#[test]
fn every_16_bit_pattern() {
    let all: Vec<_> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    let next: Vec<_> = (0..=u16::MAX).flat_map(|bits| bits.wrapping_add(1).to_ne_bytes()).collect();
    for (dtype, op) in kernels().filter(|(dtype, _)| dtype.size() == 2) {
        let mut hostile = all.clone();
        reference::fill(dtype, Data::Hostile, 1, &mut hostile);
        // The average of neighbours is always a tie.
        for others in [&[&all][..], &[&next], &[&hostile], &[&next, &hostile]] {
            Case::new(dtype, op, [&all].iter().chain(others).map(|input| input.to_vec()).collect()).check();
        }
    }
}

#[test]
fn every_pair_of_bytes() {
    let (low, high): (Vec<_>, Vec<_>) = (0..=u16::MAX).map(|pair| (pair as u8, (pair >> 8) as u8)).unzip();
    for (dtype, op) in kernels().filter(|(dtype, _)| dtype.size() == 1) {
        Case::new(dtype, op, vec![low.clone(), high.clone()]).check();
    }
}

#[test]
fn integer_averages_are_exact_at_the_ends_of_the_range() {
    use DataType::*;
    for dtype in [I8, U8, I16, U16, I32, U32, I64, U64] {
        let middle = 1u64 << (8 * dtype.size() - 1);
        let totals = (0..256).flat_map(|i| [0, middle].map(|end| end.wrapping_add(i).wrapping_sub(128)));
        let totals: Vec<_> = totals.flat_map(|total| total.to_le_bytes().into_iter().take(dtype.size())).collect();
        for n in 2..=64 {
            let mut inputs = vec![vec![0; totals.len()]; n];
            inputs[0].clone_from(&totals);
            Case::new(dtype, ReduceOp::Avg, inputs).check();
        }
    }
}

#[test]
fn nothing_beyond_the_buffers_is_read() {
    // SAFETY: this only asks for a number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    // SAFETY: a new mapping, of which only the middle page is opened.
    let (mapping, open) = unsafe {
        let mapping =
            libc::mmap(std::ptr::null_mut(), 3 * page, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        assert_ne!(mapping, libc::MAP_FAILED);
        assert_eq!(libc::mprotect(mapping.add(page), page, libc::PROT_READ | libc::PROT_WRITE), 0);
        (mapping, mapping.add(page).cast::<u8>())
    };
    for reducer in REDUCERS.iter() {
        for (dtype, op) in kernels() {
            for count in (0..130).chain([2049 / dtype.size() + 1]) {
                for buffer in [open, open.wrapping_add(page - count * dtype.size())] {
                    // SAFETY: the buffer lies within the open page.
                    unsafe { reducer.reduce(dtype, op, &[buffer.cast_const(); 2], &[buffer], count) };
                }
            }
        }
    }
    // SAFETY: nothing uses the mapping any more.
    unsafe { libc::munmap(mapping, 3 * page) };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn the_threads_float_mode_is_ignored_and_kept() {
    /// Sets the mode, and returns the previous one without its exception flags.
    fn swap_mode(new: u32) -> u32 {
        let mut old = 0u32;
        // SAFETY: no floating-point code runs under another mode than the default, unless the reducer is wrong.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const new);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("mrs {:x}, fpcr", "msr fpcr, {:x}", inout(reg) old, in(reg) u64::from(new));
        }
        old & !0x3f
    }
    let modes = if cfg!(target_arch = "x86_64") {
        // Flush to zero, denormals are zero, round down, round toward zero, trap on everything.
        [0x9f80, 0x1fc0, 0x3f80, 0x7f80, 0]
    } else {
        // Flush to zero, round down, round toward zero, default NaN, alternative half precision.
        [1 << 24, 2 << 22, 3 << 22, 1 << 25, 1 << 26]
    };
    for (dtype, op) in kernels() {
        for n in [2, 3] {
            let case = Case::random(dtype, op, Data::Hostile, n, 1001);
            for mode in modes {
                case.check_placed(1, &[n], |call| {
                    let default = swap_mode(mode);
                    call();
                    assert_eq!(swap_mode(default), mode);
                });
            }
        }
    }
}
