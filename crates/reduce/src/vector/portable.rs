//! Plain Rust, which the compiler vectorises as far as the target's baseline allows.

use super::{Vector, short};
use crate::adjusted::{self, Recipe};
use crate::format::Format;
use crate::kernel::{self, Job};
use crate::operator::Operator;
use crate::rmsnorm::{self, Task};

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Portable([u32; 4]);

// SAFETY: it is 16 bytes of plain bits.
unsafe impl Vector for Portable {
    const HOT: bool = false;

    unsafe fn run<F: Format<K>, O: Operator, const K: usize>(job: &Job) {
        // SAFETY: the contract is the same.
        unsafe { kernel::run::<Self, F, O, K>(job) }
    }

    unsafe fn run_adjusted<F: Format<K>, const K: usize>(job: &Job, recipe: &Recipe) {
        // SAFETY: the contract is the same.
        unsafe { adjusted::run::<Self, F, K>(job, recipe) }
    }

    unsafe fn run_rmsnorm<F: Format<K>, const K: usize>(task: &Task) {
        // SAFETY: the contract is the same.
        unsafe { rmsnorm::run::<Self, F, K>(task) }
    }

    #[inline(always)]
    unsafe fn load_short(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the contract is the same.
        Self(bytemuck::cast(unsafe { short::load(from, bytes) }))
    }

    #[inline(always)]
    unsafe fn store_short(self, to: *mut u8, bytes: usize) {
        // SAFETY: the contract is the same.
        unsafe { short::store(bytemuck::cast(self.0), to, bytes) }
    }
}
