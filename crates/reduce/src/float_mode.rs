//! The thread's floating-point mode, which programs change: `torch.set_flush_denormal` does, for one.

/// While this lives, the thread rounds to nearest even, keeps subnormals and does not trap.
///
/// The compiler assumes that mode everywhere, so it may move arithmetic across the switch. The work must therefore
/// load its operands and store its results while the guard lives: memory accesses do not cross it.
pub struct DefaultFloatMode {
    /// The caller's mode, if it differs. Reading the register is cheap and writing it is not.
    saved: Option<register::Bits>,
}

impl DefaultFloatMode {
    /// Sets the mode, until the guard is dropped.
    #[inline(always)]
    pub fn enter() -> Self {
        let mode = register::read();
        let saved = (mode & register::CONTROLS != register::DEFAULT).then_some(mode);
        if saved.is_some() {
            register::write(mode & !register::CONTROLS | register::DEFAULT);
        }
        Self { saved }
    }
}

impl Drop for DefaultFloatMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(mode) = self.saved {
            register::write(mode);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// Denormals-are-zero, the exception masks, rounding and flush-to-zero.
    pub const CONTROLS: Bits = 0xffc0;
    pub const DEFAULT: Bits = 0x1f80;

    #[inline(always)]
    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: this only writes `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    #[inline(always)]
    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// Every field changes some result or enables a trap.
    pub const CONTROLS: Bits = !0;
    pub const DEFAULT: Bits = 0;

    #[inline(always)]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: this only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    #[inline(always)]
    pub fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Elsewhere the mode is taken to be the default.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u32;
    pub const CONTROLS: Bits = !0;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub fn write(_: Bits) {}
}
