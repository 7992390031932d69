//! The signals that a launcher acts on, as a queue.

use std::sync::mpsc::{self, Receiver};
use std::time::Instant;
use std::{io, mem, ptr, thread};

use rustix::process::Signal;

/// The ranks are outside the terminal's foreground group, so its signals reach them only through us.
const PASSED_ON: [Signal; 6] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT, Signal::TSTP, Signal::CONT];

pub struct Signals(Receiver<Signal>);

impl Signals {
    /// Catches `SIGCHLD` and the signals to pass on. One that is ignored, as under `nohup`, stays so for the ranks too.
    pub fn catch() -> io::Result<Self> {
        let wanted = PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal)).chain([Signal::CHILD]);
        let mut caught = signal_hook::iterator::Signals::new(wanted.map(Signal::as_raw))?;
        let (sender, receiver) = mpsc::channel();
        let relay = move || caught.forever().filter_map(Signal::from_named_raw).try_for_each(|it| sender.send(it));
        thread::Builder::new().spawn(relay)?;
        Ok(Self(receiver))
    }

    /// The next signal, or `None` at the deadline.
    pub fn next(&self, deadline: Option<Instant>) -> Option<Signal> {
        match deadline {
            Some(deadline) => self.0.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
            None => self.0.recv().ok(),
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the present one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal.as_raw(), ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
