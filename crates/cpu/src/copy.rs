//! The ways to copy. A rank chooses among them alone, since its peers cannot tell.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use oxccl_node::sync::ptr;

use crate::tuning::CACHE_LINE;

/// Below this, the C library's copy is the fastest.
const LEAST_LOOP_BYTES: usize = 2 << 10;

/// One way to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copier {
    /// The string instruction where the processor has a fast one, and else the C library's copy. It takes the lines
    /// that it overwrites without fetching them. Newer libraries avoid it on all of AMD's processors.
    String,
    /// A loop of vectors, where that is faster.
    Vectors,
    /// The same past the caches, so that the lines which it overwrites are not fetched first. The library does that
    /// only within one large copy, and ours come a chunk at a time.
    Streaming,
}

impl Copier {
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if bytes < LEAST_LOOP_BYTES {
                ptr::copy_nonoverlapping(from, to, bytes)
            } else {
                self.large(from, to, bytes)
            }
        }
    }

    #[inline(never)]
    unsafe fn large(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise, and the loops run only where they can.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::String if is_x86_feature_detected!("ermsb") => by_string(from, to, bytes),
                #[cfg(target_arch = "x86_64")]
                Self::Vectors if is_x86_feature_detected!("avx2") => by_lines::<false>(from, to, bytes),
                #[cfg(target_arch = "x86_64")]
                Self::Streaming if is_x86_feature_detected!("avx2") => by_lines::<true>(from, to, bytes),
                _ => ptr::copy_nonoverlapping(from, to, bytes),
            }
        }
    }
}

/// # Safety
/// As for [`Copier::copy`].
#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn by_string(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise, and Rust keeps the direction flag clear. Later stores do not pass these.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
/// As for [`Copier::copy`]. The processor has AVX2, and there are at least two lines.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_lines<const STREAMS: bool>(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_store_si256, _mm256_stream_si256};

    /// How far a streaming copy fetches ahead: the processor's own prefetcher stops at the end of each page. It stays
    /// within the input, since a peer may be writing what follows.
    const AHEAD: usize = 1 << 10;

    let head = to.addr().wrapping_neg() % CACHE_LINE;
    let tail = bytes - (bytes - head) % CACHE_LINE;
    // SAFETY: the three parts cover the range once, and the middle one is whole lines of the output.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        let mut at = head;
        while at < tail {
            let ([low, high], line) = (from.add(at).cast::<[__m256i; 2]>().read_unaligned(), to.add(at).cast());
            if STREAMS {
                if at + AHEAD < tail {
                    _mm_prefetch::<_MM_HINT_T1>(from.add(at + AHEAD).cast());
                }
                _mm256_stream_si256(line, low);
                _mm256_stream_si256(line.add(1), high);
            } else {
                _mm256_store_si256(line, low);
                _mm256_store_si256(line.add(1), high);
            }
            at += CACHE_LINE;
        }
        if STREAMS {
            // Pairs with whatever acquires our next release: without it, these stores could come after that.
            _mm_sfence();
        }
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
    }
}

/// Copies over lines that a peer may have read last.
///
/// Taking them back from a core on another die costs twice as much as sending the new bytes through memory, and from a
/// core on the same die less. A virtual machine does not say which it has, and may move. So now and then this times it.
#[derive(Clone, Copy, Debug)]
pub struct AdaptiveCopier {
    near: Copier,
    /// A probe that takes longer finds the peer far. With zero there are none.
    far_from: Duration,
    is_far: bool,
    /// The last probe said otherwise. One alone may have been interrupted.
    has_doubt: bool,
    until_probe: u8,
}

impl AdaptiveCopier {
    const PROBE_BYTES: usize = 4 << 10;
    const COPIES_BETWEEN_PROBES: u8 = 32;

    pub fn new(near: Copier, far_from: Duration) -> Self {
        Self { near, far_from, is_far: false, has_doubt: false, until_probe: 0 }
    }

    /// # Safety
    /// As for [`Copier::copy`].
    #[inline]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise, and a probe writes only what the copy then overwrites.
        unsafe {
            if bytes < Self::PROBE_BYTES || self.far_from.is_zero() {
                return self.near.copy(from, to, bytes);
            }
            match self.until_probe.checked_sub(1) {
                Some(left) => self.until_probe = left,
                None => self.note(Self::probe(to)),
            }
            if self.is_far { Copier::Streaming } else { self.near }.large(from, to, bytes);
        }
    }

    /// # Safety
    /// [`Self::PROBE_BYTES`] at `to` may be overwritten.
    #[cold]
    unsafe fn probe(to: *mut u8) -> Duration {
        // These fences order nothing for a peer. They wait for earlier stores, and then for the timed ones.
        fence(Ordering::SeqCst);
        let start = Instant::now();
        // SAFETY: the caller's promise.
        (0..Self::PROBE_BYTES).step_by(CACHE_LINE).for_each(|at| unsafe { to.add(at).write_volatile(0) });
        fence(Ordering::SeqCst);
        start.elapsed()
    }

    fn note(&mut self, probe: Duration) {
        let differs = (probe > self.far_from) != self.is_far;
        self.is_far ^= differs && self.has_doubt;
        self.has_doubt = differs && !self.has_doubt;
        self.until_probe = if self.has_doubt { 0 } else { Self::COPIES_BETWEEN_PROBES };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_copies_exactly_its_bytes_at_any_alignment() {
        let input = Vec::from_iter((1..=251).cycle().take(4300));
        let mut far = AdaptiveCopier::new(Copier::Vectors, Duration::from_nanos(1));
        for (start, bytes) in (0..64).flat_map(|start| (2040..2112).chain(4090..4100).map(move |it| (start, it))) {
            for copier in [Some(Copier::String), Some(Copier::Vectors), Some(Copier::Streaming), None] {
                let (mut output, mut expected) = ([0; 4300], [0; 4300]);
                expected[start..][..bytes].copy_from_slice(&input[3..][..bytes]);
                let (from, to) = (input[3..].as_ptr(), output[start..].as_mut_ptr());
                // SAFETY: both ranges lie within their arrays.
                unsafe { copier.map_or_else(|| far.copy(from, to, bytes), |it| it.copy(from, to, bytes)) };
                assert!(output == expected, "{copier:?}: {bytes} bytes at {start}");
            }
        }
    }

    #[test]
    fn it_takes_two_probes_in_a_row_to_change_the_way() {
        let mut copier = AdaptiveCopier::new(Copier::Vectors, Duration::from_nanos(400));
        let mut after = |nanoseconds| {
            copier.note(Duration::from_nanos(nanoseconds));
            (copier.is_far, copier.until_probe == 0)
        };
        let expected = [(false, true), (false, false), (false, true), (true, false), (true, true), (false, false)];
        assert_eq!([900, 100, 900, 900, 100, 100].map(&mut after), expected);
    }
}
