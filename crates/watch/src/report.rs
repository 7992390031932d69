//! What a rank leaves of its recorder when it fails or ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use oxccl_core::settings::DumpWhen;
use oxccl_core::{Error, ErrorKind, Result, Settings, limits, log, refused, spawn};
use oxccl_recorder::{Dump, Record};

use crate::Lookout;

/// The calls that are printed.
const LAST_CALLS: u64 = 4;
const TIME_TO_WRITE: Duration = Duration::from_millis(200);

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
            _ => {
                let (dump, (done, when_done)) = (self.dump(), mpsc::channel());
                let thread = spawn("oxccl-dump", move || {
                    dump();
                    done.send(())
                });
                // The process may exit as soon as it has the error. But an abort must not wait for a slow disk.
                if when_done.recv_timeout(TIME_TO_WRITE).is_ok() {
                    let _ = thread.map(JoinHandle::join);
                }
            }
        }
    }

    /// Reads the recorder. The result writes it.
    fn dump(&self) -> impl FnOnce() + use<> {
        let end = self.recorder.current().end;
        let last = (end.saturating_sub(LAST_CALLS)..end).filter_map(|index| self.recorder.deed(index));
        let last = Vec::from_iter(last.map(|(deed, _)| deed.to_string()));
        let last = if last.is_empty() { "none".into() } else { last.join(", ") };
        let (rank, name) = (self.rank, format!("{:016x}", self.fingerprint.load(Relaxed)));
        let file =
            self.dumps.folder.as_ref().map(|it| (it.join(format!("oxccl-{name}-{rank}.json")), self.recorder.record()));
        move || {
            let rest = match file.map(|(path, record)| write(&path, record?).map(|()| path)) {
                Some(Ok(path)) => format!("its record is in {}", path.display()),
                Some(Err(error)) => error.to_string(),
                None if end == 0 => return,
                None => "OXCCL_DUMP_DIR would keep its whole record".into(),
            };
            log::warn(format_args!("the last calls of rank {rank} on communicator {name} were {last}; {rest}"));
        }
    }
}

fn write(path: &Path, record: Record) -> Result<()> {
    let (json, action) =
        (Dump::new(vec![record]).to_json(), format!("write its record to {} (OXCCL_DUMP_DIR)", path.display()));
    limits::check_file_size(json.len(), &action)?;
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, json)).map_err(refused(&action))
}

impl Drop for Lookout {
    fn drop(&mut self) {
        if self.dumps.when == DumpWhen::End && self.health.check().is_ok() && self.recorder.current().end > 0 {
            self.dump()();
        }
    }
}
