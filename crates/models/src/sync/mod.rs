//! `oxccl_node::sync` over loom.
//!
//! The shipped code finds its atomics at offsets in zeroed memory, where loom's cannot lie. So these keep the real
//! layout, and an address stands for one of loom's objects. Those are all made before the ranks start, since loom
//! counts the making as a write.

pub mod atomic;
pub mod ptr;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::sync::{Condvar, Mutex};
use node::HostAllocation;
use oxccl_core::{Exchange, Result};

use self::atomic::AtomicU32;

const SHARED_BYTES: usize = 32 << 20;
/// Races on plain memory are looked for in words of this size.
const WORD: usize = 8;

thread_local! {
    // All of a model's threads take turns on one real thread.
    static MEMORY: std::sync::Arc<HostAllocation> = HostAllocation::new(SHARED_BYTES).unwrap();
    static EXECUTION: RefCell<Option<Rc<Execution>>> = const { RefCell::new(None) };
}

/// Runs `model` in every order that has at most so many `preemptions`, and with every stale value that loom allows.
/// `LOOM_MAX_PREEMPTIONS` replaces that bound.
pub fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let (atomics, words) = (Pool::new(96, || AtomicU64::new(0)), Pool::new(256, || UnsafeCell::new(())));
        EXECUTION.set(Some(Rc::new(Execution { atomics, words, futexes: Pool::new(3, Default::default) })));
        model();
        for &address in Execution::current().words.places.borrow().keys() {
            // SAFETY: it is a word of the shared memory, which the next execution must find zeroed.
            unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, WORD) };
        }
    });
}

struct Execution {
    atomics: Pool<AtomicU64>,
    words: Pool<UnsafeCell<()>>,
    futexes: Pool<(Mutex<()>, Condvar)>,
}

impl Execution {
    fn current() -> Rc<Self> {
        EXECUTION.with_borrow(|execution| execution.clone().expect("a model is running"))
    }
}

/// Gives each address an object of its own.
struct Pool<T> {
    objects: Vec<T>,
    places: RefCell<HashMap<usize, usize>>,
}

impl<T> Pool<T> {
    fn new(count: usize, make: impl Fn() -> T) -> Self {
        Self { objects: (0..count).map(|_| make()).collect(), places: RefCell::default() }
    }

    fn at(&self, address: usize) -> &T {
        let mut places = self.places.borrow_mut();
        let next = places.len();
        self.objects.get(*places.entry(address).or_insert(next)).expect("the pool is large enough for the model")
    }
}

/// An execution's one piece of shared memory.
pub struct SharedMemory;

impl SharedMemory {
    pub fn open(_: &mut impl Exchange, bytes: usize) -> Result<Self> {
        assert!(bytes < SHARED_BYTES);
        Ok(Self)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        MEMORY.with(|memory| memory.as_ptr())
    }

    /// Its last `bytes`, which no layout reaches.
    pub fn window(bytes: usize) -> *mut u8 {
        Self.as_ptr().wrapping_add(SHARED_BYTES - bytes)
    }

    pub unsafe fn discard(&self, _: Range<usize>) -> Result<()> {
        unreachable!("no model suspends")
    }
}

/// Tells loom of a plain access, unless it is to a rank's own memory.
fn touch(start: *const u8, bytes: usize, writes: bool) {
    let start = start.expose_provenance();
    if MEMORY.with(|memory| memory.range().contains(&start)) {
        let execution = Execution::current();
        for address in (start / WORD * WORD..start + bytes).step_by(WORD) {
            let word = execution.words.at(address);
            if writes { word.with_mut(|_| ()) } else { word.with(|_| ()) }
        }
    }
}

/// As the kernel does, it compares and sleeps under a lock. It has no limit, so a lost wake-up is a deadlock.
pub fn sleep_on(word: &AtomicU32, value: u32, _limit: Duration) {
    let execution = Execution::current();
    let (lock, sleepers) = execution.futexes.at(std::ptr::from_ref(word).addr());
    let guard = lock.lock().unwrap();
    if word.load(Ordering::Relaxed) == value {
        drop(sleepers.wait(guard));
    }
}

pub fn wake_all(word: &AtomicU32) {
    let execution = Execution::current();
    let (lock, sleepers) = execution.futexes.at(std::ptr::from_ref(word).addr());
    let _guard = lock.lock().unwrap();
    sleepers.notify_all();
}
