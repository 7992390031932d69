//! The panic guard.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};

use oxccl::{Error, Result};
use oxccl_core::error;

use crate::handle::Held;

/// Runs `body`. If that panics, `comms` fail with the panic's message, which is also the error returned.
#[inline(always)]
pub fn contain<T>(comms: &[Held], body: impl FnOnce() -> Result<T>) -> Result<T> {
    // Unwind safety: what a panic can leave half done is in the communicators, which then take no more calls.
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(fail(comms, &*payload)))
}

#[cold]
fn fail(comms: &[Held], payload: &dyn Any) -> Error {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    let error = error!(Internal, "a bug in oxccl: {}", message.unwrap_or("a panic with no message"));
    for comm in comms {
        comm.fail(error.clone());
    }
    error
}

#[cfg(test)]
mod tests {
    use oxccl::{Communicator, Config, Device};

    use crate::config::Options;
    use crate::entry::Entry;
    use crate::handle::Handle;
    use crate::{export, last_error};

    #[test]
    fn a_panic_fails_the_communicator_and_keeps_its_message() {
        let (handle, entry) = Handle::open(Entry::new(Options::unset().unwrap())).unwrap();
        entry.settle(Ok(Communicator::local(1, &Config::new().device(Device::Cpu)).unwrap().remove(0))).unwrap();
        let code = export::enter::<()>("ncclTest", || handle.with(|comm| panic!("rank {} is lost", comm.rank())));
        assert_eq!(code, 3);
        assert_eq!(last_error::latest(), c"a bug in oxccl: rank 0 is lost");
        assert_eq!(entry.failure().unwrap().message(), "a bug in oxccl: rank 0 is lost");
    }
}
