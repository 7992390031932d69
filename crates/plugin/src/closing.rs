//! Closing a channel's control connections.
//!
//! A receive cannot be cancelled, and a plugin may take a connection that is closed with one posted for an abort:
//! aws-ofi-nccl then gives up resources that other connections share. So each end fills the other's standing receives
//! with farewells, and closes once its own are filled. The peer may drop its end much later or never, so a thread waits.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_core::{Result, log};

use crate::context::ignore;
use crate::control::{Reader, Writer};

/// After this the connections are left open, which harms no other.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long an exit waits for peers that are ending too, and then for the threads to stop.
const AT_EXIT: Duration = Duration::from_millis(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

static THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub fn close(mut writer: Writer, mut reader: Reader) {
    static EXIT_HANDLER: Once = Once::new();
    // SAFETY: the handler is a plain function. It runs before those that the plugin has registered in `init`.
    EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(stop_threads) });
    writer.say_farewell();
    let counted = Counted::new();
    // Without a thread, they are closed here and now.
    let _ = thread::Builder::new().name("oxccl-farewell".into()).spawn(move || {
        let _counted = counted;
        match exchange_farewells(&mut writer, &mut reader) {
            Ok(false) => {
                log!(Net, "NET/Plugin: the connections to a peer that has not closed its own are left open");
                std::mem::forget((reader, writer));
            }
            outcome => {
                ignore(outcome.map(drop));
                drop((reader, writer));
            }
        }
    });
}

/// Returns whether every request has ended.
fn exchange_farewells(writer: &mut Writer, reader: &mut Reader) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE && !IS_EXITING.load(Ordering::SeqCst) {
        let has_worked = writer.advance()? | reader.receive()?.is_some();
        if writer.is_idle() && reader.is_idle() {
            return Ok(true);
        }
        if !has_worked {
            thread::sleep((start.elapsed() / 8).min(LONGEST_NAP));
        }
    }
    Ok(false)
}

/// No thread may be in a plugin while that takes itself apart.
extern "C" fn stop_threads() {
    for is_exiting in [false, true] {
        IS_EXITING.store(is_exiting, Ordering::SeqCst);
        let start = Instant::now();
        while THREADS.load(Ordering::SeqCst) > 0 && start.elapsed() < AT_EXIT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

struct Counted;

impl Counted {
    fn new() -> Self {
        THREADS.fetch_add(1, Ordering::SeqCst);
        Self
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        THREADS.fetch_sub(1, Ordering::SeqCst);
    }
}
