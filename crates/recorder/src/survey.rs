//! Reading the recorders of running processes.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use oxccl_core::{Error, Result, refused};
use rustix::fs::OFlags;

use crate::layout::{NAME, Words};
use crate::{Record, read};

/// Far more communicators than a process can have.
const MOST_RECORDERS: u64 = 1 << 16;

/// What this machine's processes have recorded.
#[derive(Debug, Default)]
pub struct Survey {
    /// Each rank's, with the number by which this process knows its process.
    pub records: Vec<(u32, Record)>,
    /// The processes that have a recorder that could not be read.
    pub unread: Vec<(u32, Error)>,
}

/// Reads every process whose descriptors this one may see: those of the same user, or for root all.
pub fn survey() -> Result<Survey> {
    let (mut survey, name) = (Survey::default(), format!("/memfd:{NAME} (deleted)"));
    for process in fs::read_dir("/proc").map_err(refused("list /proc"))?.flatten() {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let descriptors = fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten();
        for path in descriptors.map(|descriptor| descriptor.path()) {
            let is_recorder = || fs::read_link(&path).is_ok_and(|target| target.as_os_str() == &*name);
            if !is_recorder() {
                continue;
            }
            // A forked child has its parent's file too.
            let own_pid = own_pid(&process.path()).unwrap_or(pid);
            for outcome in read_all(&path).unwrap_or_else(|error| vec![Err(error)]) {
                match outcome {
                    Ok(record) if record.identity.pid == own_pid => survey.records.push((pid, record)),
                    Err(error) if is_recorder() => survey.unread.push((pid, error)),
                    _ => {}
                }
            }
        }
    }
    survey.unread.dedup();
    Ok(survey)
}

/// The number that a process has in its own namespace.
fn own_pid(process: &Path) -> Option<u32> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("NSpid:"))?.split_whitespace().last()?.parse().ok()
}

fn read_all(path: &Path) -> Result<Vec<Result<Record>>> {
    // The descriptor may by now be another, whose opening would wait.
    let file = File::options().read(true).custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32).open(path);
    let file = file.map_err(refused("open a flight recorder"))?;
    let recorders = file.metadata().map_err(refused("inspect a flight recorder"))?.len() / size_of::<Words>() as u64;
    let read = |place: u64| {
        let offset = |word: usize| place * size_of::<Words>() as u64 + (word * size_of::<u64>()) as u64;
        read::record(|first, words| file.read_exact_at(bytemuck::cast_slice_mut(words), offset(first))).transpose()
    };
    Ok((0..recorders.min(MOST_RECORDERS)).filter_map(read).collect())
}
