//! The log, which NCCL's variables control. Its lines are NCCL's after the word `oxccl`, so that searches still work:
//!
//! ```text
//! oxccl host:pid:tid [device] NCCL INFO text
//! ```
//!
//! It is set up whenever the settings are parsed. Until then it prints only [`warn`]ings.

mod options;
mod output;
mod stamp;

use std::collections::VecDeque;
use std::fmt::Arguments;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{MutexGuard, OnceLock};
use std::time::UNIX_EPOCH;

pub use self::options::Subsystem;
pub(crate) use self::options::{Level, Options};
use self::output::{Output, Stream};
use crate::{NCCL_RELEASE, Settings, settings};

/// Prints a detail if `NCCL_DEBUG` and `NCCL_DEBUG_SUBSYS` ask for it. If they do not, it costs one relaxed load, and
/// the arguments are not evaluated:
///
/// ```
/// use oxccl_core::log;
///
/// let count = || -> usize { unreachable!("the log is off") };
/// log!(Coll, "AllReduce: count {}", count());
/// ```
#[macro_export]
macro_rules! log {
    ($subsystem:ident, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Subsystem::$subsystem) {
            $crate::log::detail(format_args!($($message)+));
        }
    };
}

/// Whether the details of `subsystem` are printed.
#[inline]
pub fn enabled(subsystem: Subsystem) -> bool {
    any_enabled(subsystem as u64)
}

/// The same for any of these bits of NCCL's, as a plugin gives them.
#[inline]
pub fn any_enabled(subsystems: u64) -> bool {
    DETAILED.load(Ordering::Relaxed) & subsystems != 0
}

/// Prints a detail of set-up, if the settings ask for those.
pub fn info(settings: &Settings, message: Arguments<'_>) {
    if settings.verbose && enabled(Subsystem::Init) {
        detail(message);
    }
}

/// Prints something that the user must see whatever the settings: on standard error, and in the log's file too.
#[cold]
pub fn warn(message: Arguments<'_>) {
    let (origin, message, mut log) = (origin(), message.to_string(), lock());
    let file = log.file().filter(|&stream| stream == Stream::File);
    let reported = log.reported.take_if(|(reported, _)| *reported == message).map(|(_, stream)| stream);
    for stream in [Some(Stream::Stderr), file].into_iter().flatten().filter(|&stream| Some(stream) != reported) {
        log.print(stream, Level::Warn, &format!("{origin} WARN {message}"));
    }
    log.warned.truncate(RECENT_WARNINGS);
    log.warned.push_front(message);
}

/// Prints an error that a caller is given, if `NCCL_DEBUG` asks for those and it was not a warning already.
#[cold]
pub fn error(message: &str) {
    settings::refresh();
    let (origin, mut log) = (origin(), lock());
    if log.prints(Level::Warn) && !log.warned.iter().any(|warned| warned == message) {
        let stream = log.file().unwrap_or(Stream::Stderr);
        log.print(stream, Level::Warn, &format!("{origin} WARN {message}"));
        log.reported = Some((message.to_owned(), stream));
    }
}

/// Moves what would go to standard output to standard error, for a program whose output is data.
pub fn spare_stdout() {
    lock().details = Stream::Stderr;
}

/// Tells the log how to find the calling thread's GPU. As in NCCL, a line from a thread with none says 0.
pub fn find_device_with(current_device: fn() -> Option<i32>) {
    let _ = CURRENT_DEVICE.set(current_device);
}

/// For [`log!`].
#[doc(hidden)]
#[cold]
pub fn detail(message: Arguments<'_>) {
    let line = format!("{} INFO {message}", origin());
    lock().print_detail(Level::Info, &line);
}

/// Says which library this is, the first time that the settings ask.
pub(crate) fn version() {
    let mut log = lock();
    if log.has_named_version || !(log.prints(Level::Version) || log.prints(Level::Info)) {
        return;
    }
    log.has_named_version = true;
    let [major, minor, patch] = NCCL_RELEASE;
    let version = format!("NCCL version {major}.{minor}.{patch}+oxccl-{}", env!("CARGO_PKG_VERSION"));
    if log.prints(Level::Info) {
        drop(log);
        detail(format_args!("{version}"));
    } else {
        log.print_detail(Level::Version, &version);
    }
}

pub(crate) fn configure(options: Options) {
    let mut log = lock();
    DETAILED.store(options.detailed(), Ordering::Relaxed);
    log.options = Some(options);
    log.output.close();
}

/// The bits of the subsystems that are on.
static DETAILED: AtomicU64 = AtomicU64::new(0);
static CURRENT_DEVICE: OnceLock<fn() -> Option<i32>> = OnceLock::new();

/// Enough for every rank of a process to have warned.
const RECENT_WARNINGS: usize = crate::MAX_LOCAL_RANKS;

struct Log {
    options: Option<Options>,
    output: Output,
    /// Where details go if there is no file.
    details: Stream,
    has_named_version: bool,
    /// A failed GPU call is both a warning and an error, in either order. These two keep it to one line.
    warned: VecDeque<String>,
    reported: Option<(String, Stream)>,
}

fn lock() -> MutexGuard<'static, Log> {
    static LOG: crate::ForkSafe<Log> = crate::ForkSafe::new(|| Log {
        options: None,
        output: Output::new(),
        details: Stream::Stdout,
        has_named_version: false,
        warned: VecDeque::new(),
        reported: None,
    });
    LOG.lock()
}

impl Log {
    fn prints(&self, level: Level) -> bool {
        self.options.as_ref().is_some_and(|options| options.prints(level))
    }

    /// Where `NCCL_DEBUG_FILE` leads, if anywhere. A log that cannot be kept is no reason to stop a job.
    fn file(&mut self) -> Option<Stream> {
        self.output.open(self.options.as_ref()?.file()?).unwrap_or_else(|complaint| {
            self.print(Stream::Stderr, Level::Warn, &format!("{} WARN {complaint}", origin_on(0)));
            None
        })
    }

    fn print_detail(&mut self, level: Level, line: &str) {
        let stream = self.file().unwrap_or(self.details);
        self.print(stream, level, line);
    }

    fn print(&self, stream: Stream, level: Level, line: &str) {
        let format = self.options.as_ref().map_or("", |options| options.stamp_format(level));
        let stamp = stamp::stamp(format, UNIX_EPOCH.elapsed().unwrap_or_default());
        self.output.write(stream, &format!("{stamp}{line}\n"));
    }
}

/// A line's head, up to its level. It asks the GPU driver, so the log must not be locked.
fn origin() -> String {
    origin_on(CURRENT_DEVICE.get().and_then(|current_device| current_device()).unwrap_or(0))
}

fn origin_on(device: i32) -> String {
    let thread = rustix::thread::gettid().as_raw_nonzero();
    format!("oxccl {}:{}:{thread} [{device}] NCCL", output::host_name(), std::process::id())
}
