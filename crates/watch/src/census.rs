//! Whether a process has a thread that could still make a call.
//!
//! A thread that sleeps with no time limit on a private futex can be woken only by another of its process. So if all
//! are such, or in calls that wait, or known to make no calls and wake no thread, then none can go on before one of
//! those calls ends. A signal's handler is the exception, and is disregarded.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

/// Threads are read one by one, so each must be found twice, this far apart, not to have run between.
const INTERVAL: Duration = Duration::from_millis(400);

/// Ours that only serve peers, and those of PyTorch's store, which only serve sockets.
const SERVANTS: &[&str] =
    &["oxccl-lifeline", "oxccl-attendant", "oxccl-matcher", "oxccl-proxy", "pt_tcpstore", "pt_tcpstore_uv"];

pub type ThreadId = i32;

pub fn this_thread() -> ThreadId {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Each sleeper, and how often it has left a processor.
type Sleepers = Vec<(ThreadId, u64)>;

#[derive(Default)]
pub struct Census<Situation> {
    /// The last count, which found sleepers alone or else `None`.
    last: Option<(Instant, Situation, Option<Sleepers>)>,
    is_confirmed: bool,
}

impl<Situation: Clone + PartialEq> Census<Situation> {
    /// Whether no thread can go on but the blocked ones, for as long as `situation` lasts.
    pub fn has_found_no_other(&self, situation: &Situation) -> bool {
        self.is_confirmed && self.last.as_ref().is_some_and(|last| last.1 == *situation)
    }

    /// Counts the threads, if that is due.
    pub fn take(&mut self, situation: &Situation, is_blocked: impl Fn(ThreadId) -> bool) {
        let last = self.last.as_ref().filter(|last| last.1 == *situation);
        if last.is_none() {
            self.is_confirmed = false;
        }
        if !self.is_confirmed && self.last.as_ref().is_none_or(|last| last.0.elapsed() >= INTERVAL) {
            let sleepers = count(is_blocked);
            self.is_confirmed = sleepers.is_some() && last.is_some_and(|last| last.2 == sleepers);
            self.last = Some((Instant::now(), situation.clone(), sleepers));
        }
    }
}

#[derive(Debug, PartialEq)]
enum Sleep {
    /// Until the thread with this id ends, unless the futex at this address is in shared memory.
    Join(ThreadId, u64),
    Futex,
}

/// The other threads, if all sleep.
fn count(is_blocked: impl Fn(ThreadId) -> bool) -> Option<Sleepers> {
    let folder = Path::new("/proc/self/task");
    let number = |entry: std::io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let threads = fs::read_dir(folder).ok()?.map(number).collect::<Option<Vec<ThreadId>>>()?;
    // The `/proc` of another namespace has other numbers.
    threads.contains(&this_thread()).then_some(())?;
    let (mut sleepers, mut sleeps, mut has_waker) = (Sleepers::new(), Vec::new(), false);
    for &thread in threads.iter().filter(|&&thread| !is_blocked(thread)) {
        let read = |name| fs::read_to_string(folder.join(thread.to_string()).join(name)).ok();
        let name = read("comm")?;
        if is_of_gpu_driver(name.trim_end()) {
            // These wake the threads that wait for the GPU.
            has_waker = true;
        } else if SERVANTS.contains(&name.trim_end()) {
            // One that is at work may hold a lock.
            has_waker |= thread != this_thread() && !read("status")?.contains("State:\tS");
        } else {
            sleeps.push(sleep_in(&read("syscall")?)?);
            sleepers.push((thread, switches(&read("status")?)?));
        }
    }
    let lasts = |sleep: &Sleep| match *sleep {
        Sleep::Join(other, address) => {
            (is_blocked(other) || sleepers.iter().any(|(thread, _)| *thread == other))
                && fs::read_to_string("/proc/self/maps").is_ok_and(|maps| is_private(&maps, address))
        }
        Sleep::Futex => !has_waker,
    };
    sleeps.iter().all(lasts).then_some(sleepers)
}

fn is_private(maps: &str, address: u64) -> bool {
    let holds = |line: &str| {
        let ((start, rest), number) = (line.split_once('-')?, |text| u64::from_str_radix(text, 16).ok());
        let (end, access) = rest.split_once(' ')?;
        Some((number(start)?..number(end)?).contains(&address) && access.starts_with("rw-p"))
    };
    maps.lines().any(|line| holds(line) == Some(true))
}

fn is_of_gpu_driver(name: &str) -> bool {
    let is_numbered = |digits: &str| digits.len() == 11 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    name == "cuda-EvtHandlr" || name.strip_prefix("cuda").is_some_and(is_numbered)
}

/// `syscall` is the call's number and then its arguments.
fn sleep_in(syscall: &str) -> Option<Sleep> {
    let mut fields = syscall.split_whitespace();
    (fields.next()?.parse() == Ok(libc::SYS_futex)).then_some(())?;
    let mut argument = || u64::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
    let (address, operation, value, limit) = (argument()?, argument()? as i32, argument()?, argument()?);
    let command = operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
    ([libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&command) && limit == 0).then_some(())?;
    // The kernel wakes a thread's joiner through a futex that is not private, and that holds the thread's id.
    Some(if operation & libc::FUTEX_PRIVATE_FLAG != 0 { Sleep::Futex } else { Sleep::Join(value as ThreadId, address) })
}

fn switches(status: &str) -> Option<u64> {
    let counts = status.lines().filter_map(|line| line.split_once("voluntary_ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().ok()).reduce(|a, b| Some(a? + b?))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_futex_with_no_limit_is_a_sleep() {
        let futex =
            |arguments: &str| sleep_in(&format!("{} 0x7f00 {arguments} 0x0 0xffffffff 0x7ffc 0x7f1", libc::SYS_futex));
        assert_eq!(futex("0x189 0x0 0x0"), Some(Sleep::Futex));
        assert_eq!(futex("0x109 0x4d2 0x0"), Some(Sleep::Join(1234, 0x7f00)));
        assert_eq!(futex("0x189 0x0 0x7ffd"), None);
        assert_eq!(futex("0x81 0x1 0x0"), None);
        assert_eq!((sleep_in("running"), sleep_in("-1 0x7ffc 0x7f1"), sleep_in("")), (None, None, None));
    }

    #[test]
    fn another_process_can_wake_a_futex_in_shared_memory() {
        let maps = "1000-2000 rw-p 00000000 00:00 0\n2000-3000 rw-s 00000000 00:01 7 /memfd:x (deleted)\n";
        assert_eq!([0x1fff, 0x2000, 0x3000].map(|address| is_private(maps, address)), [true, false, false]);
    }

    #[test]
    fn a_program_is_not_taken_for_the_driver() {
        let names = ["cuda00001400006", "cuda-EvtHandlr", "cuda_train", "cuda"];
        assert_eq!(names.map(is_of_gpu_driver), [true, true, false, false]);
    }
}
