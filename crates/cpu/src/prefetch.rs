//! Starting to move a cache line before it is needed. These are only hints.

/// Takes the line at `address` from whoever has it, so that a later store need not wait.
#[inline(always)]
pub fn to_write(address: *const u8) {
    // SAFETY: a prefetch neither faults nor changes memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Fetches the line at `address`.
#[inline(always)]
pub fn to_read(address: *const u8) {
    // SAFETY: a prefetch neither faults nor changes memory.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
