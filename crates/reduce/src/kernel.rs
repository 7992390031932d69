//! The reduction: one pass over memory, a vector at a time.
//!
//! A step loads the same position of every input, widens it, combines the values as a tree in registers, then rounds
//! and stores the total. All its loads precede its stores and steps never overlap, so an output may be an input.
//!
//! Splitting n values after the largest power of two below n gives a full binary tree with its missing leaves left
//! out. So the inputs can be cut into groups of any power of two, each a tree in straight code, and a loop joins the
//! groups' subtotals. Larger groups are faster and cost more code, so only the hot cases get one group for all.
//!
//! Everything here must be inlined into [`Vector::run`], which alone has the instruction set enabled.

use std::mem::MaybeUninit;

use oxccl_core::MAX_LOCAL_RANKS;

use crate::format::Format;
use crate::operator::Operator;
use crate::vector::Vector;

/// How many subtotals can wait for their right-hand neighbours at once.
const DEPTH: usize = MAX_LOCAL_RANKS.ilog2() as usize;

/// From this size, a short first step to align the stores pays for itself.
const ALIGN_FROM_BYTES: usize = 2048;

/// `for $part in 0..$k`, for up to 4 parts. Thousands of tiny loops would take the compiler minutes to unroll.
macro_rules! for_parts {
    ($part:ident in $k:ident => $body:expr) => {
        for_parts!($part in $k => $body; 0 1 2 3)
    };
    ($part:ident in $k:ident => $body:expr; $($index:literal)*) => {$(
        if const { $index < $k } {
            let $part = $index;
            $body;
        }
    )*};
}

/// The operands of [`Reducer::reduce`](crate::Reducer::reduce).
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub inputs: &'a [*const u8],
    pub output: *mut u8,
    /// A second output.
    pub copy: Option<*mut u8>,
    pub bytes: usize,
    /// The lone output had better be written past the caches.
    pub streams: bool,
}

impl<'a> Job<'a> {
    #[inline(always)]
    pub fn new(inputs: &'a [*const u8], outputs: &[*mut u8], bytes: usize) -> Self {
        assert!((1..=2).contains(&outputs.len()), "a reduction takes 1 or 2 outputs");
        Self { inputs, output: outputs[0], copy: outputs.get(1).copied(), bytes, streams: false }
    }

    /// Writes `result`, or only its first `short` bytes, at byte `at` of each output. They must lie within the job.
    #[inline(always)]
    pub unsafe fn store<V: Vector>(self, result: V, at: usize, short: Option<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            store(result, self.output.wrapping_add(at), short);
            if let Some(copy) = self.copy {
                store(result, copy.wrapping_add(at), short);
            }
        }
    }
}

/// # Safety
/// The processor must support `V`, and `job` must meet the contract of [`Reducer::reduce`](crate::Reducer::reduce).
#[inline(always)]
pub unsafe fn run<V: Vector, F: Format<K>, O: Operator, const K: usize>(job: &Job) {
    let job = *job;
    let mut at = 0;
    // A loop, so that the short steps at both ends share their code.
    let mut short = match job.bytes {
        bytes if bytes < V::BYTES => bytes,
        bytes if bytes < ALIGN_FROM_BYTES => 0,
        _ => job.output.addr().wrapping_neg() % V::BYTES / F::BYTES * F::BYTES,
    };
    loop {
        if short > 0 {
            // SAFETY: the step lies within the job, and covers whole elements.
            unsafe { step::<V, F, O, K, 2>(job, at, Some(short)) };
            at += short;
        }
        if at == job.bytes {
            return;
        }
        let end = job.bytes - (job.bytes - at) % V::BYTES;
        // SAFETY: `at..end` is whole vectors within the job.
        unsafe {
            if const { V::HOT && F::HOT && O::HOT } && matches!(job.inputs.len(), 2 | 4 | 8) {
                match job.inputs.len() {
                    2 if job.streams && (job.output.addr() + at).is_multiple_of(V::BYTES) => {
                        streamed::<V, F, O, K>(job, at, end)
                    }
                    2 => unrolled::<V, F, O, K, 2>(job, at, end),
                    4 => unrolled::<V, F, O, K, 4>(job, at, end),
                    _ => unrolled::<V, F, O, K, 8>(job, at, end),
                }
            } else {
                steps::<V, F, O, K, 4>(job, at, end);
            }
        }
        (at, short) = (end, job.bytes - end);
    }
}

/// [`steps`] for exactly `N` inputs: the pointers stay in registers, the tree has no branches, and the compiler turns
/// an average's division into the multiplication that is equal for a power of two.
#[inline(always)]
unsafe fn unrolled<V: Vector, F: Format<K>, O: Operator, const K: usize, const N: usize>(
    job: Job,
    start: usize,
    end: usize,
) {
    let inputs: [_; N] = job.inputs.try_into().expect("the caller matched the length");
    // SAFETY: it is the same job.
    unsafe { steps::<V, F, O, K, N>(Job { inputs: &inputs, ..job }, start, end) }
}

/// [`unrolled`] for two inputs, into one output that is aligned at `at`. With more, the output is less of the traffic.
#[inline(always)]
unsafe fn streamed<V: Vector, F: Format<K>, O: Operator, const K: usize>(job: Job, mut at: usize, end: usize) {
    let inputs: [_; 2] = job.inputs.try_into().expect("the caller matched the length");
    while at < end {
        // SAFETY: the vector lies within the job, and is aligned in the output.
        unsafe { total::<V, F, O, K, 2>(&inputs, at, None).stream(job.output.add(at)) };
        at += V::BYTES;
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it. It pairs with whatever acquires our next release, which these stores could
    // otherwise come after.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Reduces the bytes `at..end`, which must be whole vectors within the job.
#[inline(always)]
unsafe fn steps<V: Vector, F: Format<K>, O: Operator, const K: usize, const GROUP: usize>(
    job: Job,
    mut at: usize,
    end: usize,
) {
    while at < end {
        // SAFETY: the vector lies within `at..end`.
        unsafe { step::<V, F, O, K, GROUP>(job, at, None) };
        at += V::BYTES;
    }
}

/// Reduces one vector from byte `at`, or only its first `short` bytes. They must lie within the job.
#[inline(always)]
unsafe fn step<V: Vector, F: Format<K>, O: Operator, const K: usize, const GROUP: usize>(
    job: Job,
    at: usize,
    short: Option<usize>,
) {
    // SAFETY: the bytes lie within each input and output.
    unsafe { job.store(total::<V, F, O, K, GROUP>(job.inputs, at, short), at, short) }
}

/// What a [`step`] stores.
#[inline(always)]
unsafe fn total<V: Vector, F: Format<K>, O: Operator, const K: usize, const GROUP: usize>(
    inputs: &[*const u8],
    at: usize,
    short: Option<usize>,
) -> V {
    let n = inputs.len();
    let mut total = tree::<V, K, GROUP>(
        n,
        // SAFETY: `tree` asks only for ranks below `n`, and the bytes lie within that input.
        #[inline(always)]
        |rank| F::widen(unsafe { load((*inputs.as_ptr().wrapping_add(rank)).wrapping_add(at), short) }),
        #[inline(always)]
        |left, right| O::combine::<V, F::Number>(left, right),
    );
    for_parts!(part in K => total[part] = O::finish::<V, F::Number>(total[part], n));
    F::narrow(total)
}

/// Reads a vector, or only its first `short` bytes. They must be readable, and the processor must support `V`.
#[inline(always)]
pub unsafe fn load<V: Vector>(from: *const u8, short: Option<usize>) -> V {
    // SAFETY: the caller vouches for these bytes.
    unsafe {
        match short {
            Some(bytes) => V::load_short(from, bytes),
            None => V::load(from),
        }
    }
}

/// Writes a vector, or only its first `short` bytes. They must be writable.
#[inline(always)]
pub unsafe fn store<V: Vector>(vector: V, to: *mut u8, short: Option<usize>) {
    // SAFETY: the caller vouches for these bytes.
    unsafe {
        match short {
            Some(bytes) => vector.store_short(to, bytes),
            None => vector.store(to),
        }
    }
}

/// Combines `leaf(0)` to `leaf(n - 1)` in the fixed order, for `n` from 1 to 64.
#[inline(always)]
pub fn tree<V: Vector, const K: usize, const GROUP: usize>(
    n: usize,
    leaf: impl Fn(usize) -> [V; K],
    operator: impl Fn(V, V) -> V,
) -> [V; K] {
    // Entry `level` is a subtotal of 2^level groups, and is in use while that bit of `done` is set.
    let mut waiting = [const { MaybeUninit::uninit() }; DEPTH];
    let mut done = 0;
    loop {
        let first = done * GROUP;
        let mut total = group::<V, K, GROUP>(first, n, &leaf, &operator);
        let last = first + GROUP >= n;
        // A group takes in the subtrees that it completes, as a carry would. The last one takes in all that wait.
        let mut levels = if last { done } else { done & !(done + 1) };
        while levels != 0 {
            // SAFETY: this bit of `done` is set, so the entry was written.
            let left = unsafe { waiting[levels.trailing_zeros() as usize].assume_init() };
            total = combine(left, total, &operator);
            levels &= levels - 1;
        }
        if last {
            return total;
        }
        waiting[done.trailing_ones() as usize].write(total);
        done += 1;
    }
}

/// The tree over the `GROUP` leaves from `first`, without those from `n` on. `GROUP` is 2, 4 or 8.
#[inline(always)]
fn group<V: Vector, const K: usize, const GROUP: usize>(
    first: usize,
    n: usize,
    leaf: &impl Fn(usize) -> [V; K],
    operator: &impl Fn(V, V) -> V,
) -> [V; K] {
    // `$left`, joined by `$right` if that subtree's first leaf exists.
    macro_rules! node {
        ($left:expr, $split:literal => $right:expr) => {{
            let left = $left;
            if const { $split < GROUP } && first | $split < n { combine(left, $right, operator) } else { left }
        }};
    }
    macro_rules! pair {
        ($left:literal, $right:literal) => {
            node!(leaf(first | $left), $right => leaf(first | $right))
        };
    }
    node!(node!(pair!(0, 1), 2 => pair!(2, 3)), 4 => node!(pair!(4, 5), 6 => pair!(6, 7)))
}

#[inline(always)]
fn combine<V: Vector, const K: usize>(mut left: [V; K], right: [V; K], operator: &impl Fn(V, V) -> V) -> [V; K] {
    for_parts!(part in K => left[part] = operator(left[part], right[part]));
    left
}
