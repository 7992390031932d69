//! `ncclRedOp_t`: the built-in operators, and the pre-multiplied sums that a communicator makes.

use std::ffi::c_int;

use oxccl::raw::{Call, Scalar};
use oxccl::{DataType, Error, Result};
use oxccl_core::{ensure, error};

use crate::argument::{self, non_null};
use crate::entry::Entry;
use crate::export::export;
use crate::handle::Handle;

const SCALAR_DEVICE: c_int = 0;
const SCALAR_HOST_IMMEDIATE: c_int = 1;

/// Each call takes a copy, so the handle can be destroyed while calls that used it are deferred or queued.
#[derive(Clone, Copy)]
pub struct PreMulSum {
    dtype: DataType,
    scalar: Scalar,
}

// SAFETY: the scalar's address is only passed on, to calls whose callers answer for it on whatever thread.
unsafe impl Send for PreMulSum {}

export! {
    fn ncclRedOpCreatePreMulSum(
        op: *mut c_int, scalar: *mut u8, datatype: c_int, residence: c_int, comm: Handle,
    ) -> Result<()> {
        let (entry, out, dtype) = (comm.hold()?, non_null("op", op)?, argument::datatype(datatype)?);
        entry.ready()?;
        let dtype = entry.encoded(dtype)?;
        let in_memory = Scalar::At(non_null("scalar", scalar)?.as_ptr());
        let scalar = match residence {
            SCALAR_DEVICE => in_memory,
            // SAFETY: the caller's promise.
            SCALAR_HOST_IMMEDIATE => Scalar::Value(unsafe { in_memory.read(dtype) }),
            _ => return Err(error!(InvalidArgument, "residence {residence} is not an ncclScalarResidence_t")),
        };
        // SAFETY: the caller's promise.
        unsafe { out.write(entry.operators.insert(PreMulSum { dtype, scalar })) };
        Ok(())
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Result<()> {
        ensure!(argument::built_in_op(op).is_none(), InvalidArgument, "op {op} is built in, and cannot be destroyed");
        comm.hold()?.operators.remove(op).map(drop).ok_or_else(|| unknown(op))
    }
}

/// `call` with the operator that `op` names on `entry`.
#[inline(always)]
pub fn apply(entry: &Entry, op: c_int, call: Call) -> Result<Call> {
    match argument::built_in_op(op) {
        Some(op) => Ok(call.with_op(op)),
        None => Ok(call.with_scale(scalar(entry, op, call.dtype)?)),
    }
}

fn scalar(entry: &Entry, op: c_int, used_for: DataType) -> Result<Scalar> {
    let PreMulSum { dtype, scalar } = entry.operators.get(op).ok_or_else(|| unknown(op))?;
    ensure!(dtype == used_for, InvalidArgument, "op {op} was created for {dtype}, but datatype is {used_for}");
    Ok(scalar)
}

fn unknown(op: c_int) -> Error {
    error!(InvalidArgument, "op {op} is not an operator of this communicator: it was never created, or is destroyed")
}
