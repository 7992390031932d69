//! The calls of `oxccl_moe.h`.

mod exchange;
mod experts;

use std::sync::{Arc, Mutex};

use oxccl::Result;
use oxccl_core::error;

use crate::argument::non_null;
use crate::registry::{Registry, Token};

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
