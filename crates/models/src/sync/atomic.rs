//! Atomics with the size of the real ones. They start as zero, and their values are loom's.

pub use loom::sync::atomic::{Ordering, fence};

use super::Execution;

macro_rules! atomics {
    ($($name:ident: $value:ty = $narrow:expr;)*) => {$(
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name($value);

        impl $name {
            pub fn load(&self, order: Ordering) -> $value {
                $narrow(self.with(|word| word.load(order)))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.with(|word| word.store(value as u64, order));
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                $narrow(self.with(|word| word.swap(value as u64, order)))
            }

            pub fn fetch_add(&self, value: $value, order: Ordering) -> $value {
                $narrow(self.with(|word| word.fetch_add(value as u64, order)))
            }

            pub fn fetch_or(&self, value: $value, order: Ordering) -> $value {
                $narrow(self.with(|word| word.fetch_or(value as u64, order)))
            }

            pub fn compare_exchange(
                &self, old: $value, new: $value, ok: Ordering, or: Ordering,
            ) -> Result<$value, $value> {
                self.with(|word| word.compare_exchange(old as u64, new as u64, ok, or)).map($narrow).map_err($narrow)
            }

            fn with<T>(&self, access: impl FnOnce(&loom::sync::atomic::AtomicU64) -> T) -> T {
                access(Execution::current().atomics.at(std::ptr::from_ref(self).addr()))
            }
        }
    )*};
}

atomics! {
    AtomicBool: bool = |word| word != 0;
    AtomicU8: u8 = |word| word as u8;
    AtomicU32: u32 = |word| word as u32;
    AtomicU64: u64 = std::convert::identity;
    AtomicUsize: usize = |word| word as usize;
}
