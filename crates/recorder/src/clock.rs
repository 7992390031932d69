//! The processor's counter, which is quicker to read than any clock, and its conversion to the time of day.

use rustix::time::{ClockId, clock_gettime};

#[inline(always)]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    {
        let count;
        // SAFETY: Linux lets programs read this register.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
        count
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    nanoseconds(ClockId::Monotonic)
}

fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds since 1970.
pub fn time_of_day() -> u64 {
    nanoseconds(ClockId::Realtime)
}

/// The counter and `clock` at one moment. Of a few tries, it is the one that was least interrupted.
fn reading(clock: ClockId) -> [u64; 2] {
    let tries = [(); 3].map(|()| (ticks(), nanoseconds(clock), ticks()));
    let (before, time, after) = tries.into_iter().min_by_key(|it| it.2.wrapping_sub(it.0)).expect("there are three");
    [before.midpoint(after), time]
}

/// What [`Calendar::since`] takes.
pub fn origin() -> [u64; 2] {
    reading(ClockId::Monotonic)
}

/// Turns counts into times of day.
pub struct Calendar {
    now: [u64; 2],
    nanoseconds_a_tick: f64,
}

impl Calendar {
    /// For counts between `origin` and now.
    pub fn since(origin: [u64; 2]) -> Self {
        let [ticks, time] = self::origin();
        let nanoseconds_a_tick = time.saturating_sub(origin[1]) as f64 / ticks.saturating_sub(origin[0]).max(1) as f64;
        Self { now: reading(ClockId::Realtime), nanoseconds_a_tick }
    }

    pub fn now(&self) -> u64 {
        self.now[1]
    }

    pub fn time_at(&self, ticks: u64) -> u64 {
        self.now().saturating_sub((self.now[0].saturating_sub(ticks) as f64 * self.nanoseconds_a_tick) as u64)
    }
}
