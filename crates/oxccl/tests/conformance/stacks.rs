//! Where the threads of a test that has hung are.

use std::backtrace::Backtrace;
use std::ffi::c_int;
use std::time::Duration;
use std::{fs, thread};

const SIGNAL: c_int = libc::SIGPWR;
/// A process first reads its symbols.
const TIME_TO_PRINT: Duration = Duration::from_secs(3);

/// For a process that holds ranks.
pub fn print_when_asked() {
    extern "C" fn print(_: c_int) {
        // In one piece, since all threads print at once.
        let text = format!("{} is in\n{}", thread::current().name().unwrap_or("a thread"), Backtrace::force_capture());
        eprint!("{text}");
    }
    // SAFETY: the handler allocates and locks, but only in a process that has hung and is about to be killed.
    unsafe { libc::signal(SIGNAL, print as extern "C" fn(c_int) as libc::sighandler_t) };
}

/// Has each thread of these processes print its stack. They must be children that nobody has waited for.
pub fn ask(processes: impl Iterator<Item = u32>) {
    for process in processes {
        for task in fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten() {
            let thread: u32 = task.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: it takes no pointers.
            unsafe { libc::syscall(libc::SYS_tgkill, process, thread, SIGNAL) };
        }
    }
    thread::sleep(TIME_TO_PRINT);
}
