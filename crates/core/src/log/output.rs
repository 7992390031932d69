//! Where lines go: a standard stream, or the file that `NCCL_DEBUG_FILE` names.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process;

/// `File` is the log's file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
    File,
}

/// The log's file, which is opened when there is a line for it.
pub struct Output {
    /// What the pattern led to, and in which process: a forked child has another `%p`.
    opened: Option<(u32, Option<Stream>)>,
    file: Option<File>,
    /// Paths that already hold lines of this process, or of its parent.
    started: Vec<String>,
}

impl Output {
    pub const fn new() -> Self {
        Self { opened: None, file: None, started: Vec::new() }
    }

    pub fn close(&mut self) {
        (self.opened, self.file) = (None, None);
    }

    /// The stream that `pattern` leads to. If it cannot be opened, the error comes once and then `None`.
    pub fn open(&mut self, pattern: &str) -> Result<Option<Stream>, String> {
        if let Some((_, stream)) = self.opened.filter(|(opener, _)| *opener == process::id()) {
            return Ok(stream);
        }
        let path = expand(pattern, &host_name(), process::id());
        let stream = self.open_path(&path);
        self.opened = Some((process::id(), stream.as_ref().ok().copied()));
        stream.map(Some).map_err(|cause| format!("cannot write to {path}, which NCCL_DEBUG_FILE names: {cause}"))
    }

    /// One write, so that the lines of several ranks do not mix. A closed stream or a full disk is no reason to fail.
    pub fn write(&self, stream: Stream, line: &str) {
        let _ = match (stream, self.file.as_ref()) {
            (Stream::File, Some(mut file)) => file.write_all(line.as_bytes()),
            (Stream::Stdout, _) => write_unlocked(io::stdout(), line),
            _ => write_unlocked(io::stderr(), line),
        };
    }

    fn open_path(&mut self, path: &str) -> io::Result<Stream> {
        // `/dev/stderr` may be a job's output file, which must not be emptied, or be told anything twice.
        if is_same_file(path, io::stderr()) {
            return Ok(Stream::Stderr);
        } else if is_same_file(path, io::stdout()) {
            return Ok(Stream::Stdout);
        }
        // Appending lets ranks share a file.
        let file = File::options().create(true).append(true).open(path)?;
        if !self.started.iter().any(|started| started == path) {
            // A pipe or a device has no length.
            let _ = file.set_len(0);
            self.started.push(path.to_owned());
        }
        self.file = Some(file);
        Ok(Stream::File)
    }
}

/// A Rust program may hold its stream's lock while it waits for the thread that logs.
fn write_unlocked(stream: impl AsFd, line: &str) -> io::Result<()> {
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        rest = &rest[rustix::io::retry_on_intr(|| rustix::io::write(&stream, rest))?..];
    }
    Ok(())
}

fn is_same_file(path: &str, stream: impl AsFd) -> bool {
    let (Ok(named), Ok(open)) = (fs::metadata(path), rustix::fs::fstat(stream)) else { return false };
    (named.dev(), named.ino()) == (open.st_dev, open.st_ino)
}

/// Up to its first dot, and fit for a file's name.
pub fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().replace(['/', '%'], "-");
    name.split('.').next().unwrap_or_default().to_owned()
}

fn expand(pattern: &str, host: &str, process: u32) -> String {
    let parts = pattern.split("%%").map(|part| part.replace("%h", host).replace("%p", &process.to_string()));
    parts.collect::<Vec<_>>().join("%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_nccls() {
        assert_eq!(expand("/logs/%h.%p.%%p.%x%", "node1", 42), "/logs/node1.42.%p.%x%");
    }
}
