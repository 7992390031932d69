//! Running a compiler as a process of its own. The application may reap or ignore children, so an exit status only ever
//! explains a failure, and the output is what shows a success.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use oxccl_core::limits;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::pack::{MAX_BYTES, replace};

const RUNNER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runner"));

/// Some fifty times what the largest program takes.
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 5 } else { 900 });

pub struct Ended {
    pub output: Vec<u8>,
    complaints: String,
    status: Option<ExitStatus>,
}

impl Ended {
    /// Why there is no result.
    pub fn failure(&self) -> io::Error {
        let said = Vec::from_iter(self.complaints.trim().lines().take(40)).join("\n");
        let with = |end: String| if said.is_empty() { end } else { format!("{end}: {said}") };
        io::Error::other(match self.status.map(|status| (status.signal(), status.code())) {
            Some((Some(signal), _)) => with(format!("it crashed with signal {signal}")),
            Some((_, Some(code))) if code == 0 || said.is_empty() => with(format!("it exited with status {code}")),
            _ if said.is_empty() => "it ended without a result".into(),
            _ => said,
        })
    }

    pub fn is_known_to_have_failed(&self) -> bool {
        self.status.is_some_and(|status| !status.success())
    }
}

/// With these a user changes the options of the application's own kernels, which would change our results.
const OVERRIDES: [&str; 3] = ["CCC_OVERRIDE_OPTIONS", "HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND"];

/// Runs `runner/main.rs`, with what `prepare` adds.
pub fn run(prepare: impl Fn(&mut Command) -> &mut Command, input: &[u8]) -> io::Result<Ended> {
    let run_at = |path: &Path| run_command(prepare(&mut Command::new(path)), input);
    let from_memory = in_memory(RUNNER).and_then(|file| run_at(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()));
    let ended = from_memory.or_else(|cause| {
        // Some systems run no file that is only in memory.
        if !matches!(cause.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) {
            return Err(cause);
        }
        let folder = super::scratch()?;
        let path = folder.path().join("runner");
        replace(&path, RUNNER, 0o700).and_then(|()| run_at(&path))
    });
    ended.map_err(|cause| io::Error::other(format!("cannot run it in a process of its own: {cause}")))
}

/// Its streams are files, since a pipe would not end while any process that the application has forked holds it.
fn run_command(command: &mut Command, input: &[u8]) -> io::Result<Ended> {
    let [output, complaints] = [in_memory(&[])?, in_memory(&[])?];
    OVERRIDES.iter().for_each(|name| _ = command.env_remove(name));
    // A signal to the application's group, which that may handle, must not end it. It ends with its parent.
    command.arg0("oxccl-compile").process_group(0);
    let mut child =
        command.stdin(in_memory(input)?).stdout(output.try_clone()?).stderr(complaints.try_clone()?).spawn()?;
    let start = Instant::now();
    let status = loop {
        match child.try_wait() {
            Ok(None) if start.elapsed() < PATIENCE => sleep((start.elapsed() / 16).min(Duration::from_millis(20))),
            Ok(None) => {
                let _ = (kill_process_group(Pid::from_child(&child), Signal::KILL), child.wait());
                return Err(io::Error::other(format!("it had not finished after {} s", PATIENCE.as_secs())));
            }
            Ok(status) => break status,
            Err(_) => break None,
        }
    };
    let complaints = String::from_utf8_lossy(&contents(complaints, 16 << 10)?).into();
    Ok(Ended { output: contents(output, MAX_BYTES)?, complaints, status })
}

/// The answer of a compiler that is a library. What that writes goes in `scratch`.
pub fn ask_library(arguments: &[&OsStr], input: &[u8], scratch: Option<&Path>) -> io::Result<Vec<u8>> {
    let ended = run(|runner| runner.args(arguments).envs(scratch.map(|folder| ("TMPDIR", folder))), input)?;
    match ended.output.split_last_chunk() {
        Some((answer, &length)) if u64::from_le_bytes(length) == answer.len() as u64 => Ok(answer.into()),
        _ => Err(ended.failure()),
    }
}

fn in_memory(bytes: &[u8]) -> io::Result<File> {
    limits::check_file_size(bytes.len(), "start a compiler").map_err(io::Error::other)?;
    // Linux knows the second flag from 6.3 on, and may then demand it of the runner's file.
    let create = |flags| memfd_create("oxccl-compile", MemfdFlags::CLOEXEC | flags);
    let file = create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?;
    // If the application has closed a standard stream, the child's would displace a file with that number.
    let mut file = File::from(rustix::io::fcntl_dupfd_cloexec(file, 3)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn contents(mut file: File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
