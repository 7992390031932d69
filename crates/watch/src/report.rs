//! What a rank leaves of its recorder when it fails or ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use oxccl_core::settings::DumpWhen;
use oxccl_core::{Error, ErrorKind, Result, Settings, limits, log, refused};
use oxccl_recorder::Dump;

use crate::Lookout;

/// The calls that are printed.
const LAST_CALLS: u64 = 4;

pub struct Dumps {
    when: DumpWhen,
    folder: Option<PathBuf>,
}

impl Dumps {
    pub fn new(settings: &Settings) -> Self {
        Self { when: settings.dump, folder: settings.dump_dir.clone() }
    }
}

impl Lookout {
    /// From now on a failure is noted and dumped. Call it after set-up, so that the peers are told of one first.
    pub fn report_failures(self: &Arc<Self>) {
        let lookout = Arc::downgrade(self);
        self.health.on_failure(move |error| lookout.upgrade().iter().for_each(|lookout| lookout.report(error)));
    }

    fn report(&self, error: &Error) {
        self.recorder.note_failure(error.message());
        // Many programs end by an abort. One that ends a wait is worth a dump.
        let is_routine = error.kind() == ErrorKind::Aborted && self.state().cases.is_empty();
        match self.dumps.when {
            DumpWhen::Never => {}
            DumpWhen::Failure if is_routine => {}
            _ => self.dump(),
        }
    }

    fn dump(&self) {
        let end = self.recorder.current().end;
        let last = (end.saturating_sub(LAST_CALLS)..end).filter_map(|index| self.recorder.deed(index));
        let last = Vec::from_iter(last.map(|(deed, _)| deed.to_string()));
        let last = if last.is_empty() { "none".into() } else { last.join(", ") };
        let rest = match self.dumps.folder.as_deref().map(|folder| self.write(folder)) {
            Some(Ok(path)) => format!("its record is in {}", path.display()),
            Some(Err(error)) => error.to_string(),
            None if end == 0 => return,
            None => "OXCCL_DUMP_DIR would keep its whole record".into(),
        };
        let (rank, fingerprint) = (self.rank, self.fingerprint.load(Relaxed));
        log::warn(format_args!("the last calls of rank {rank} on communicator {fingerprint:016x} were {last}; {rest}"));
    }

    fn write(&self, folder: &Path) -> Result<PathBuf> {
        let path = folder.join(format!("oxccl-{:016x}-{}.json", self.fingerprint.load(Relaxed), self.rank));
        let json = Dump::new(vec![self.recorder.record()?]).to_json();
        let action = format!("write its record to {} (OXCCL_DUMP_DIR)", path.display());
        limits::check_file_size(json.len(), &action)?;
        fs::create_dir_all(folder).and_then(|()| fs::write(&path, json)).map_err(refused(&action)).map(|()| path)
    }
}

impl Drop for Lookout {
    fn drop(&mut self) {
        if self.dumps.when == DumpWhen::End && self.health.check().is_ok() && self.recorder.current().end > 0 {
            self.dump();
        }
    }
}
