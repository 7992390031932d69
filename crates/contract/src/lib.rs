//! The tests that every transport must pass.
//!
//! ```ignore
//! Suite::of_transports(&*first, &*second).run();
//! Suite::of_channels(make_a_pair).largest_put(256 << 10).run();
//! ```
//!
//! Each end has a thread, polls only while it expects something, and sleeps for as long as `prepare_sleep` allows. So a
//! lost wake-up fails, once the suite's patience has run out. A failure is a panic.

mod end;
mod endings;
mod notes;
mod puts;
mod traffic;
mod wire;

use std::time::{Duration, Instant};

use oxccl_core::Region;
pub use oxccl_reference::Random;
use oxccl_transport::{Channel, Registration, Transport};

pub use crate::end::{End, Event, on_both};
pub use crate::wire::{MemoryWire, connect, try_connect, wires};

/// The two ends of one connection.
pub type Pair = [Box<dyn Channel>; 2];

/// What is tested, and how hard.
pub struct Suite<'a> {
    connect: Box<dyn Fn() -> Pair + 'a>,
    transports: Option<[&'a dyn Transport; 2]>,
    seed: u64,
    largest_put: usize,
    patience: Duration,
}

impl<'a> Suite<'a> {
    /// For channels between two transports, with memory that is registered and memory that is not.
    pub fn of_transports(first: &'a dyn Transport, second: &'a dyn Transport) -> Self {
        Self { transports: Some([first, second]), ..Self::of_channels(move || connect(first, second)) }
    }

    /// For the channels that `connect` makes, a new pair at each call. Nothing is registered.
    pub fn of_channels(connect: impl Fn() -> Pair + 'a) -> Self {
        let patience = Duration::from_secs(20);
        Self { connect: Box::new(connect), transports: None, seed: 1, largest_put: 6 << 20, patience }
    }

    /// Chooses other sizes, orders and payloads.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Scales the whole suite, which moves about 60 times this. It is 6 MiB unless set, and at least 4 KiB.
    pub fn largest_put(self, largest_put: usize) -> Self {
        assert!(largest_put >= 4096);
        Self { largest_put, ..self }
    }

    /// How long one wait may last. It is 20 s unless set.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Runs every case, each of which is a method too.
    pub fn run(&self) {
        macro_rules! cases {
            ($($case:ident),+ $(,)?) => {$(
                let start = Instant::now();
                eprint!("contract: {} ... ", stringify!($case));
                self.$case();
                eprintln!("{:.0?}", start.elapsed());
            )+};
        }
        cases!(
            notes_of_every_size_come_back,
            floods_of_notes_arrive_in_order,
            a_put_and_its_offer_may_come_in_either_order,
            many_puts_go_both_ways_at_once,
            a_put_without_an_offer_holds_up_no_other,
            unequal_lengths_are_an_error,
            delivered_notes_outlive_their_sender,
            delivered_puts_outlive_their_sender,
            a_dropped_channel_writes_nothing_more,
            a_dropped_channel_reads_nothing_more,
        );
    }

    fn ends(&self) -> [End; 2] {
        (self.connect)().map(|channel| End::new(channel, self.patience))
    }

    /// Whether to register: each answer that can make a difference.
    fn registering(&self) -> &'static [bool] {
        if self.transports.is_some() { &[false, true] } else { &[false] }
    }

    /// The caller drops the result before it frees `bytes`.
    fn register(&self, side: usize, bytes: &[u8]) -> Option<Registration> {
        let start = bytes.as_ptr().expose_provenance();
        // SAFETY: the bytes outlive the registration.
        let registration = unsafe { self.transports?[side].register(&Region::host(start..start + bytes.len())) };
        Some(registration.expect("host memory can be registered"))
    }
}
