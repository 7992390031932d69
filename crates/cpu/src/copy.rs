//! Copying into a caller's output.

use oxccl_node::sync::ptr;

/// Whether an output is written through the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Cached,
    /// It is too large to stay in them, so fetching the lines that it overwrites would only waste bandwidth.
    Streamed,
}

impl Output {
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Streamed => stream(from, to, bytes),
                _ => ptr::copy_nonoverlapping(from, to, bytes),
            }
        }
    }
}

/// The C library streams only within one large copy, and ours come a chunk at a time.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    use crate::tuning::CACHE_LINE;

    let head = (to.addr().wrapping_neg() % CACHE_LINE).min(bytes);
    let tail = bytes - (bytes - head) % CACHE_LINE;
    // SAFETY: the three parts cover the range once, and the middle one is whole lines of the output.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for at in (head..tail).step_by(CACHE_LINE) {
            let line = from.add(at).cast::<[__m128i; 4]>().read_unaligned();
            for (index, part) in line.into_iter().enumerate() {
                _mm_stream_si128(to.add(at).cast::<__m128i>().add(index), part);
            }
        }
        // Pairs with whatever acquires our next release: without it, these stores could come after that.
        _mm_sfence();
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_its_bytes_at_any_alignment() {
        let input: Vec<u8> = (1..=255).collect();
        for (start, bytes) in (0..64).flat_map(|start| (0..200).map(move |bytes| (start, bytes))) {
            let (mut output, mut expected) = ([0; 320], [0; 320]);
            expected[start..][..bytes].copy_from_slice(&input[3..][..bytes]);
            // SAFETY: both ranges lie within their arrays.
            unsafe { Output::Streamed.copy(input[3..].as_ptr(), output[start..].as_mut_ptr(), bytes) };
            assert_eq!(output, expected, "{bytes} bytes at {start}");
        }
    }
}
