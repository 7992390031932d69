//! Reference-counted values that are named by keys, which may be stale or made up.
//!
//! Slots are never freed, so any key is safe to look up. A lookup and its release are one atomic update each, on a
//! cache line that belongs to that value alone.

use std::collections::LinkedList;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

pub struct Table<T, const SLOTS: usize> {
    slots: [Slot<T>; SLOTS],
    vacancies: Mutex<Vacancies>,
    _values: PhantomData<T>,
}

/// Names one use of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub index: u16,
    pub generation: u32,
}

#[repr(align(128))]
struct Slot<T> {
    /// The generation in the upper half, then `OPEN`, then the number of references. An open slot has one to itself.
    state: AtomicU64,
    value: AtomicPtr<Padded<T>>,
}

const OPEN: u64 = 1 << 31;
const REFERENCES: u64 = OPEN - 1;

/// Keeps the values of different threads off each other's cache lines.
#[repr(align(128))]
struct Padded<T>(T);

struct Vacancies {
    /// Slots from this one on have never been used.
    fresh: usize,
    /// The next key of each slot that has been vacated. An empty list, unlike an empty `Vec`, is all zeros, which keeps
    /// a static table out of the library's file.
    vacated: LinkedList<Key>,
}

impl<T, const SLOTS: usize> Table<T, SLOTS> {
    pub const fn new() -> Self {
        Self {
            slots: [const { Slot { state: AtomicU64::new(0), value: AtomicPtr::new(ptr::null_mut()) } }; SLOTS],
            vacancies: Mutex::new(Vacancies { fresh: 0, vacated: LinkedList::new() }),
            _values: PhantomData,
        }
    }

    /// Gives `value` a new key, unless the table is full.
    pub fn insert(&self, value: T) -> Option<Reference<'_, T, SLOTS>> {
        let mut vacancies = self.vacancies.lock().unwrap_or_else(PoisonError::into_inner);
        let key = vacancies.vacated.pop_back().or_else(|| {
            let index = u16::try_from(vacancies.fresh).ok().filter(|_| vacancies.fresh < SLOTS)?;
            vacancies.fresh += 1;
            Some(Key { index, generation: 0 })
        })?;
        let slot = &self.slots[usize::from(key.index)];
        slot.value.store(Box::into_raw(Box::new(Padded(value))), Ordering::Relaxed);
        // Release: pairs with the update in `Self::update`. The references are the slot's own and the result.
        slot.state.store(key.open_state() + 2, Ordering::Release);
        Some(Reference { table: self, key })
    }

    /// The value of `key`, unless it has been closed or never had one.
    #[inline]
    pub fn get(&self, key: Key) -> Option<Reference<'_, T, SLOTS>> {
        self.update(key, |state| state + 1)
    }

    /// As [`Self::get`], and no later lookup finds `key`. The value is dropped with its last reference.
    pub fn close(&self, key: Key) -> Option<Reference<'_, T, SLOTS>> {
        self.update(key, |state| state & !OPEN)
    }

    /// `change` must leave one counted reference for the result.
    #[inline]
    fn update(&self, key: Key, change: impl Fn(u64) -> u64) -> Option<Reference<'_, T, SLOTS>> {
        let slot = self.slots.get(usize::from(key.index))?;
        let change = |state| (state & !REFERENCES == key.open_state()).then(|| change(state));
        // Acquire: pairs with the store in `insert`.
        slot.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, change).ok()?;
        Some(Reference { table: self, key })
    }

    /// # Safety
    /// Nothing can reach the value of `key` any more.
    #[cold]
    unsafe fn vacate(&self, key: Key) {
        // SAFETY: the pointer is the box from `insert`, and the caller gives it up.
        drop(unsafe { Box::from_raw(self.slots[usize::from(key.index)].value.load(Ordering::Relaxed)) });
        let next = Key { generation: key.generation.wrapping_add(1), ..key };
        self.vacancies.lock().unwrap_or_else(PoisonError::into_inner).vacated.push_back(next);
    }
}

impl Key {
    #[inline]
    fn open_state(self) -> u64 {
        u64::from(self.generation) << 32 | OPEN
    }
}

/// Keeps a value alive, at an address that does not change.
pub struct Reference<'a, T, const SLOTS: usize> {
    table: &'a Table<T, SLOTS>,
    key: Key,
}

impl<T, const SLOTS: usize> Reference<'_, T, SLOTS> {
    pub fn key(&self) -> Key {
        self.key
    }

    /// Whether lookups still find it.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.slot().state.load(Ordering::Relaxed) & OPEN != 0
    }

    #[inline]
    fn slot(&self) -> &Slot<T> {
        &self.table.slots[usize::from(self.key.index)]
    }
}

impl<T, const SLOTS: usize> Clone for Reference<'_, T, SLOTS> {
    fn clone(&self) -> Self {
        // Relaxed: this reference keeps the value alive meanwhile.
        self.slot().state.fetch_add(1, Ordering::Relaxed);
        Self { table: self.table, key: self.key }
    }
}

impl<T, const SLOTS: usize> Deref for Reference<'_, T, SLOTS> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the slot was filled before this reference was counted, and is not emptied while any is.
        unsafe { &(*self.slot().value.load(Ordering::Relaxed)).0 }
    }
}

impl<T, const SLOTS: usize> Drop for Reference<'_, T, SLOTS> {
    #[inline(always)]
    fn drop(&mut self) {
        // AcqRel: every reference's use of the value comes before the last one frees it.
        if self.slot().state.fetch_sub(1, Ordering::AcqRel) & REFERENCES == 1 {
            // SAFETY: that was the last reference. The slot's own is gone too, so it is closed.
            unsafe { self.table.vacate(self.key) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::thread;

    use super::*;

    fn insert<T, const SLOTS: usize>(table: &Table<T, SLOTS>, value: T) -> Key {
        table.insert(value).unwrap().clone().key()
    }

    #[test]
    fn a_stale_key_does_not_find_the_next_value() {
        let table = Table::<_, 1>::new();
        let first = insert(&table, 'a');
        assert!(table.insert('x').is_none());
        assert_eq!(table.close(first).as_deref(), Some(&'a'));
        let second = insert(&table, 'b');
        assert!(table.get(first).is_none() && table.close(first).is_none());
        assert!(table.get(Key { index: 1, ..second }).is_none());
        assert_eq!(table.get(second).as_deref(), Some(&'b'));
    }

    #[test]
    fn the_last_reference_drops_the_value() {
        let (table, value) = (Table::<_, 1>::new(), Arc::new(()));
        for _ in 0..200 {
            let key = insert(&table, value.clone());
            thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        while let Some(reference) = table.get(key) {
                            thread::yield_now();
                            assert_eq!(Arc::strong_count(&reference), 2);
                        }
                    });
                }
                thread::yield_now();
                assert!(table.close(key).is_some());
            });
            assert_eq!(Arc::strong_count(&value), 1);
        }
    }
}
