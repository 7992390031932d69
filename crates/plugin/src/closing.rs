//! Closing the control connections.
//!
//! A receive cannot be cancelled, and a plugin may take a connection that is closed with one posted for an abort:
//! aws-ofi-nccl then gives up what other connections share. So nothing is closed until the communicator has gone. Then
//! each end fills the other's standing receives with farewells, and closes once its own are filled. The peer may go
//! much later or never, so a thread waits.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};
use std::{mem, thread};

use oxccl_core::{Result, log};

use crate::context::{Listener, ignore};
use crate::control::{Reader, Writer};
use crate::lock;

/// After this the connections are left open, which harms no other.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long an exit waits for peers that are ending too, and then for the threads to stop.
const AT_EXIT: Duration = Duration::from_millis(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

static THREADS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The transport and its channels share it, and it sets to work when the last of them is dropped.
pub struct Closer(Mutex<Remains>);

#[derive(Default)]
struct Remains {
    sound: Vec<(Reader, Writer)>,
    /// They can say no farewell, and are closed last.
    broken: Vec<(Reader, Writer)>,
    /// Nobody connects to it. It has the plugin set up its thread now, and not while a kernel waits for a first link.
    _listener: Option<Listener>,
}

impl Closer {
    pub fn new(listener: Listener) -> Self {
        Self(Mutex::new(Remains { _listener: Some(listener), ..Remains::default() }))
    }

    /// Takes a dropped channel's control connections.
    pub fn keep(&self, reader: Reader, mut writer: Writer, is_broken: bool) {
        writer.say_farewell();
        let remains = &mut *lock(&self.0);
        if is_broken { &mut remains.broken } else { &mut remains.sound }.push((reader, writer));
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let remains = mem::take(&mut *lock(&self.0));
        if remains.sound.is_empty() {
            return;
        }
        static EXIT_HANDLER: Once = Once::new();
        // SAFETY: the handler is a plain function. It runs before those that the plugin has registered in `init`.
        EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(stop_threads) });
        let counted = Counted::new();
        // Without a thread, they are closed here and now.
        let _ = oxccl_core::spawn("oxccl-farewell", move || {
            remains.close();
            drop(counted);
        });
    }
}

impl Remains {
    fn close(mut self) {
        let start = Instant::now();
        while !self.sound.is_empty() {
            if start.elapsed() >= PATIENCE || IS_EXITING.load(Ordering::SeqCst) {
                log!(
                    Net,
                    "NET/Plugin: the connections to {} peers that have not closed are left open",
                    self.sound.len()
                );
                return mem::forget(mem::take(&mut self.sound));
            }
            for (mut reader, mut writer) in mem::take(&mut self.sound) {
                match exchange_farewells(&mut reader, &mut writer) {
                    Ok(true) => drop((reader, writer)),
                    Ok(false) => self.sound.push((reader, writer)),
                    Err(error) => {
                        ignore(Err(error));
                        self.broken.push((reader, writer));
                    }
                }
            }
            thread::sleep((start.elapsed() / 8).min(LONGEST_NAP));
        }
    }
}

/// Does what can be done now. Returns whether every request has ended.
fn exchange_farewells(reader: &mut Reader, writer: &mut Writer) -> Result<bool> {
    while writer.advance()? | reader.receive()?.is_some() {}
    Ok(writer.is_idle() && reader.is_idle())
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
