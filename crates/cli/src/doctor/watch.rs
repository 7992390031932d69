//! Listening to a probe, until it ends or falls silent.

use std::collections::VecDeque;
use std::fmt::{self, Display, Formatter};
use std::io::{self, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::probe::{MARK, Message};

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A process that is stuck in a driver outlasts SIGKILL, and is left behind.
const TIME_TO_DIE: Duration = Duration::from_secs(2);
/// How much of what else a probe printed is quoted if it crashes.
const LAST_LINES: usize = 4;
const LONGEST_LINE: usize = 1 << 20;

pub enum Failure {
    NotStarted(io::Error),
    Error { step: String, cause: String },
    Crash { step: String, status: ExitStatus, last_words: Vec<String> },
    Silence { step: String, patience: Duration },
}

impl Display for Failure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotStarted(cause) => write!(f, "cannot start a process for these checks: {cause}"),
            Self::Error { step, cause } => write!(f, "{step} failed: {cause}"),
            Self::Crash { step, status, last_words } => {
                write!(f, "{step} ended the process ({status})")?;
                last_words.iter().try_for_each(|line| write!(f, "\n> {line}"))
            }
            Self::Silence { step, patience } => write!(f, "{step} has not ended after {} s", patience.as_secs_f64()),
        }
    }
}

/// Gives each of the probe's steps `patience`, and its messages to `hear`. The outer error is that of `hear`.
pub fn watch(
    command: io::Result<Command>,
    patience: Duration,
    mut hear: impl FnMut(Message) -> Result<()>,
) -> Result<Result<(), Failure>> {
    let mut probe = match command.and_then(Running::start) {
        Ok(probe) => probe,
        Err(cause) => return Ok(Err(Failure::NotStarted(cause))),
    };
    let (mut step, mut since, mut last_words) = ("starting".to_owned(), Instant::now(), VecDeque::new());
    loop {
        // First, so that all it wrote before it ended is read. Its own children may keep the pipe open.
        let status = probe.child.try_wait()?;
        let lines = probe.read()?;
        for line in lines.iter().flatten() {
            match line.split_once(MARK).and_then(|(_, message)| serde_json::from_str(message).ok()) {
                Some(Message::Doing(next)) => (step, since, last_words) = (next, Instant::now(), VecDeque::new()),
                Some(Message::Failed(cause)) => return Ok(Err(Failure::Error { step, cause })),
                Some(Message::Done) => return Ok(Ok(())),
                Some(message) => hear(message)?,
                None => last_words.push_back(line.clone()),
            }
            last_words.drain(..last_words.len().saturating_sub(LAST_LINES));
        }
        if let (Some(status), None) = (status, lines) {
            return Ok(Err(Failure::Crash { step, status, last_words: last_words.into() }));
        }
        if since.elapsed() > patience {
            return Ok(Err(Failure::Silence { step, patience }));
        }
    }
}

/// Dropping it kills it, since a driver can hang at exit too.
struct Running {
    child: Child,
    output: PipeReader,
    unfinished_line: Vec<u8>,
}

impl Running {
    /// It has none of our standard streams, so whoever reads those never waits for it.
    fn start(mut command: Command) -> io::Result<Self> {
        let (output, input) = io::pipe()?;
        command.stdin(Stdio::null()).stderr(input.try_clone()?).stdout(input);
        // SAFETY: it only makes a system call.
        let child = unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }.spawn()?;
        Ok(Self { child, output, unfinished_line: Vec::new() })
    }

    /// The lines that have become whole, or `None` if nothing comes for a moment.
    fn read(&mut self) -> io::Result<Option<Vec<String>>> {
        let moment = Timespec::try_from(LOOK_EVERY).expect("it is short");
        if poll(&mut [PollFd::new(&self.output, PollFlags::IN)], Some(&moment)).unwrap_or(0) == 0 {
            return Ok(None);
        }
        let mut bytes = [0; 4096];
        let len = self.output.read(&mut bytes)?;
        if len == 0 {
            thread::sleep(LOOK_EVERY);
            return Ok(None);
        }
        self.unfinished_line.truncate(LONGEST_LINE);
        self.unfinished_line.extend(&bytes[..len]);
        let whole = self.unfinished_line.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let text = String::from_utf8_lossy(self.unfinished_line.drain(..whole).as_slice()).into_owned();
        Ok(Some(text.lines().filter(|line| !line.trim().is_empty()).map(Into::into).collect()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let (_, start) = (self.child.kill(), Instant::now());
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < TIME_TO_DIE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
