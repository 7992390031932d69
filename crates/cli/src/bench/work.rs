//! One timed call, as the library takes it.

use oxccl::raw::{Call, Group, Transfer};
use oxccl::{Communicator, Result};

#[derive(Debug)]
pub enum Work {
    Collective(Call),
    Transfers(Vec<Transfer>),
}

impl Work {
    /// Makes all of `work`, in groups of `together`.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], for every call.
    pub unsafe fn submit(work: &[Self], together: usize, comm: &Communicator) -> Result<()> {
        // SAFETY: the caller's promise.
        work.chunks(together).try_for_each(|work| unsafe {
            match work {
                [Self::Collective(call)] => comm.submit(call),
                [Self::Transfers(transfers)] => comm.transfer(transfers),
                _ => Self::group(work, comm)?.submit(),
            }
        })
    }

    fn group<'a>(work: &[Self], comm: &'a Communicator) -> Result<Group<'a>> {
        let mut group = Group::new();
        for work in work {
            match work {
                Self::Collective(call) => group.push(comm, call)?,
                Self::Transfers(transfers) => group.push_transfers(comm, transfers)?,
            }
        }
        Ok(group)
    }
}
