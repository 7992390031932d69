//! Moving fewer than 16 bytes between memory and registers, for instruction sets without byte masks.
//!
//! A copy through a buffer would cost a call and a store-forwarding stall for each input. These move two pieces
//! instead, which overlap each other but stay within the range.

const _: () = assert!(cfg!(target_endian = "little"), "lanes are taken to be little-endian");

/// # Safety
/// `bytes` must be below 16, and that many must be readable.
#[inline]
pub unsafe fn load(from: *const u8, bytes: usize) -> u128 {
    macro_rules! pieces {
        ($piece:ty) => {{
            let last = bytes - size_of::<$piece>();
            // SAFETY: both pieces lie within the range.
            let piece = |at| u128::from(unsafe { from.add(at).cast::<$piece>().read_unaligned() });
            piece(0) | piece(last) << (8 * last)
        }};
    }
    match bytes {
        8.. => pieces!(u64),
        4.. => pieces!(u32),
        2.. => pieces!(u16),
        1 => pieces!(u8),
        0 => 0,
    }
}

/// # Safety
/// `bytes` must be below 16, and that many must be writable.
#[inline]
pub unsafe fn store(bits: u128, to: *mut u8, bytes: usize) {
    macro_rules! pieces {
        ($piece:ty) => {{
            let last = bytes - size_of::<$piece>();
            // SAFETY: both pieces lie within the range.
            unsafe {
                to.cast::<$piece>().write_unaligned(bits as $piece);
                to.add(last).cast::<$piece>().write_unaligned((bits >> (8 * last)) as $piece);
            }
        }};
    }
    match bytes {
        8.. => pieces!(u64),
        4.. => pieces!(u32),
        2.. => pieces!(u16),
        1 => pieces!(u8),
        0 => {}
    }
}
