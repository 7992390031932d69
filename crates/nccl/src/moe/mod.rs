//! The calls of `oxccl_moe.h`.

mod exchange;
mod experts;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use oxccl::Result;
use oxccl_core::{ensure, error};

use crate::argument::non_null;
use crate::registry::{Registry, Token};

/// `oxcclMoeConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Config {
    size: usize,
    datatype: c_int,
    threads: c_int,
    experts: usize,
    hidden: usize,
    inter: usize,
    topk: usize,
    max_tokens: usize,
    max_rows: usize,
}

impl Config {
    /// # Safety
    /// `config` is null, or begins with its size.
    unsafe fn read(config: *const Self) -> Result<Self> {
        let config = non_null("config", config.cast_mut())?;
        // SAFETY: the caller's promise.
        let size = unsafe { config.cast::<usize>().read() };
        ensure!(
            size == size_of::<Self>(),
            InvalidArgument,
            "config has the size {size}: it is from a later oxccl, or was not set up with OXCCL_MOE_CONFIG_INITIALIZER"
        );
        // SAFETY: it has that size.
        Ok(unsafe { config.read() })
    }
}

/// The objects of one kind. Calls on one take turns.
struct Objects<T> {
    /// The argument that names one.
    name: &'static str,
    live: Registry<Arc<Mutex<T>>>,
}

impl<T> Objects<T> {
    const fn new(name: &'static str) -> Self {
        Self { name, live: Registry::new() }
    }

    /// A failure leaves `out` null.
    ///
    /// # Safety
    /// `out` is null or can be written.
    unsafe fn create(&self, out: *mut Token, make: impl FnOnce() -> Result<T>) -> Result<()> {
        let out = non_null(self.name, out)?;
        // SAFETY: the caller's promise.
        unsafe {
            out.write(Token::NULL);
            out.write(Token::new(self.live.insert(Arc::new(Mutex::new(make()?)))));
        }
        Ok(())
    }

    fn with<R>(&self, token: Token, body: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let object = token.key().and_then(|key| self.live.get(key)).ok_or_else(|| self.unknown(token))?;
        body(&mut *object.lock().map_err(|_| error!(Internal, "an earlier call on {} panicked", self.name))?)
    }

    fn destroy(&self, token: Token) -> Result<()> {
        let removed = token.key().and_then(|key| self.live.remove(key));
        if removed.is_some() || token.0.is_null() { Ok(()) } else { Err(self.unknown(token)) }
    }

    fn unknown(&self, token: Token) -> oxccl::Error {
        error!(InvalidArgument, "{} {:p} was never created, or has been destroyed", self.name, token.0)
    }
}
