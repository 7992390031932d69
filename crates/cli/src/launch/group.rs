//! A process group that does not outlive this process, however this process ends.
//!
//! Its leader is a *keeper* that waits on a pipe which only we hold open, and then kills the group. That reaches the
//! ranks' own children, which a parent-death signal would not.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr;

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Dropping it kills all that is left in it.
pub struct ProcessGroup {
    keeper: Pid,
    _lifeline: PipeWriter,
    terminal: Option<File>,
}

impl ProcessGroup {
    pub fn new() -> io::Result<Self> {
        let (reader, lifeline) = io::pipe()?;
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is written before it is read, and the child makes only async-signal-safe calls.
        let keeper = unsafe {
            // The keeper is born deaf to the signals that are passed on to the group.
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let keeper = match libc::fork() {
                0 => keep(reader.as_raw_fd(), lifeline.as_raw_fd()),
                child => Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error),
            };
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            keeper?
        };
        process::setpgid(Some(keeper), Some(keeper))?;
        Ok(Self { keeper, _lifeline: lifeline, terminal: File::open("/dev/tty").ok() })
    }

    /// Starts `command` in the group. The calling thread must outlive it.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let (parent, terminal) = (process::getpid(), self.terminal.as_ref().map(File::as_raw_fd));
        let prepare = move || {
            // For a rank that leaves the group, or a keeper that is killed along with us.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            // A background group is stopped if it reads its controlling terminal, so give that up. A session of its own
            // would do the same, but also changes how the kernel shares out cores.
            if let Some(terminal) = terminal {
                // SAFETY: the descriptor is open until the exec, and this request takes no argument.
                unsafe { libc::ioctl(terminal, libc::TIOCNOTTY) };
            }
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls.
        unsafe { command.process_group(self.keeper.as_raw_nonzero().get()).pre_exec(prepare) }.spawn()
    }

    /// Signals the group, and those of `children` that have left it. They must not have been reaped.
    pub fn signal<'a>(&self, signal: Signal, children: impl Iterator<Item = &'a Child>) {
        // An error means that the process has already ended.
        let _ = process::kill_process_group(self.keeper, signal);
        for child in children.map(Pid::from_child).filter(|&child| process::getpgid(Some(child)) != Ok(self.keeper)) {
            let _ = process::kill_process(child, signal);
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // Until the keeper is reaped, no other group can have its id.
        let _ = process::kill_process_group(self.keeper, Signal::KILL);
        let _ = process::waitpid(Some(self.keeper), WaitOptions::empty());
    }
}

/// # Safety
/// This is a forked child with signals blocked, and the descriptors are the two ends of a pipe.
unsafe fn keep(reader: RawFd, writer: RawFd) -> ! {
    let mut byte = 0u8;
    // SAFETY: the caller's promise, and the pointer is to a live local.
    unsafe {
        libc::close(writer);
        libc::read(reader, (&raw mut byte).cast(), 1);
        // By our own id, so that this can never reach a group that we do not lead.
        libc::kill(-libc::getpid(), libc::SIGKILL);
        libc::_exit(0)
    }
}
