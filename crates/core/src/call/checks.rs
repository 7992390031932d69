//! The checks on a collective's arguments.

use crate::{Call, Collective, ReduceOp, Result, Scalar, ensure, error};

/// No buffer can be larger than the address space, and a signature has room for no more.
pub(crate) const MAX_BYTES: usize = (1 << 56) - 1;

impl Call {
    /// The part of `validate` that does not concern the buffers.
    #[doc(hidden)]
    #[inline(always)]
    pub fn validate_counts(&self, size: usize) -> Result<()> {
        let Self { collective, count, dtype, op, root, .. } = *self;
        if let Some(norm) = &self.norm {
            norm.validate_counts(self)?;
        }
        ensure!(
            op.takes(dtype) || !collective.reduces(),
            InvalidArgument,
            "{collective}: operator {op} is not defined for {dtype}"
        );
        ensure!(
            !collective.has_root() || root < size,
            InvalidArgument,
            "{collective}: root {root} is out of range for {size} ranks"
        );
        ensure!(
            count.checked_mul(dtype.size() * size).is_some_and(|bytes| bytes <= MAX_BYTES),
            InvalidArgument,
            "{collective}: count {count} of {dtype} is more than any memory holds"
        );
        Ok(())
    }

    /// Checks all that can be checked without touching the buffers or another rank.
    #[doc(hidden)]
    #[inline(always)]
    pub fn validate(&self, rank: usize, size: usize) -> Result<()> {
        self.validate_counts(size)?;
        if let Some(norm) = &self.norm {
            return norm.validate_buffers(self);
        }
        let collective = self.collective;
        let (send, send_bytes) = (self.send.addr(), self.send_bytes(rank, size));
        let (recv, recv_bytes) = (self.recv.addr(), self.recv_bytes(rank, size));
        self.validate_buffer("sendbuff", send, send_bytes)?;
        self.validate_buffer("recvbuff", recv, recv_bytes)?;

        if self.overlaps_oddly(rank, size) {
            // These have read offset i of each part before they write offset i of any, so whole parts may coincide.
            let parts_may_coincide = matches!(collective, Collective::ReduceScatter | Collective::AllGather);
            if send != recv && !(parts_may_coincide && send.abs_diff(recv) % self.bytes() == 0)
                || matches!(collective, Collective::Gather | Collective::Scatter)
            {
                return Err(error!(
                    InvalidArgument,
                    "{collective}: sendbuff {send:#x} and recvbuff {recv:#x} overlap, but not as an in-place call's do"
                ));
            }
        }
        if self.is_plain() { Ok(()) } else { self.validate_scale_and_bias() }
    }

    /// Whether the buffers overlap other than in NCCL's in-place form, in which a rank's own part stays where it is.
    #[doc(hidden)]
    #[inline(always)]
    pub fn overlaps_oddly(&self, rank: usize, size: usize) -> bool {
        let (send, recv) = (self.send.addr(), self.recv.addr());
        overlap((send, self.send_bytes(rank, size)), (recv, self.recv_bytes(rank, size)))
            && match self.collective {
                Collective::AllGather | Collective::Gather => send != recv + rank * self.bytes(),
                Collective::ReduceScatter | Collective::Scatter => recv != send + rank * self.bytes(),
                Collective::AllToAll => true,
                _ => send != recv,
            }
    }

    fn validate_scale_and_bias(&self) -> Result<()> {
        let Self { collective, dtype, op, .. } = *self;
        ensure!(
            op.is_arithmetic(dtype),
            InvalidArgument,
            "{collective}: operator {op} of {dtype} takes no scale or bias"
        );
        if let Some(scale) = self.scale {
            let sums = collective.reduces() && op == ReduceOp::Sum;
            ensure!(sums, InvalidArgument, "{collective}: only a sum can be pre-multiplied");
            if let Scalar::At(address) = scale {
                self.validate_buffer("scalar", address.addr(), self.dtype.size())?;
            }
        }
        if !self.bias.is_null() {
            let (bias, recv, bytes) = (self.bias.addr(), self.recv.addr(), self.bytes());
            ensure!(collective == Collective::AllReduce, InvalidArgument, "{collective}: only all_reduce takes a bias");
            self.validate_buffer("bias", bias, bytes)?;
            ensure!(
                bias == recv || !overlap((bias, bytes), (recv, bytes)),
                InvalidArgument,
                "{collective}: bias {bias:#x} and recvbuff {recv:#x} overlap in part"
            );
        }
        Ok(())
    }

    #[inline(always)]
    fn validate_buffer(&self, name: &str, address: usize, bytes: usize) -> Result<()> {
        let Self { collective, dtype, .. } = *self;
        validate_range(collective.name(), name, address, bytes)?;
        ensure!(
            bytes == 0 || !collective.reduces() || address & (dtype.size() - 1) == 0,
            InvalidArgument,
            "{collective}: {name} {address:#x} is not aligned for {dtype}"
        );
        Ok(())
    }
}

/// Refuses an address at which `operation` cannot find the `bytes` of its argument `name`.
#[inline]
pub(crate) fn validate_range(operation: &str, name: &str, address: usize, bytes: usize) -> Result<()> {
    ensure!(address != 0 || bytes == 0, InvalidArgument, "{operation}: {name} is null");
    ensure!(
        address.checked_add(bytes).is_some(),
        InvalidArgument,
        "{operation}: {name} {address:#x} is not the address of {bytes} bytes"
    );
    Ok(())
}

/// Each is a start and a length.
#[inline]
pub(crate) fn overlap(a: (usize, usize), b: (usize, usize)) -> bool {
    a.1 > 0 && b.1 > 0 && a.0 < b.0.saturating_add(b.1) && b.0 < a.0.saturating_add(a.1)
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;
    use crate::DataType;

    fn call(collective: Collective, send: usize, recv: usize, count: usize) -> Call {
        Call::new(collective, ptr::without_provenance(send), ptr::without_provenance_mut(recv), count, DataType::F32)
    }

    #[test]
    fn bad_arguments_are_named() {
        let typed = |dtype| Call { dtype, ..call(Collective::AllReduce, 64, 64, 2) };
        for (call, expected) in [
            (typed(DataType::F32).with_op(ReduceOp::Xor), "operator xor is not defined for f32"),
            (typed(DataType::Bool).with_op(ReduceOp::Avg), "operator avg is not defined for bool"),
            (typed(DataType::Bool).with_scale(Scalar::of(1u8)), "sum of bool takes no scale"),
            (typed(DataType::I16).with_op(ReduceOp::Or).with_bias(ptr::without_provenance(128)), "or of i16 takes no"),
            (call(Collective::AllReduce, 0, 64, 1), "sendbuff is null"),
            (call(Collective::AllGather, 64, 0, 1), "recvbuff is null"),
            (call(Collective::Broadcast, 64, 64, 0).with_root(4), "root 4 is out of range"),
            (call(Collective::AllReduce, 66, 128, 1), "sendbuff 0x42 is not aligned"),
            (call(Collective::AllReduce, 64, 68, 2), "overlap"),
            (call(Collective::ReduceScatter, 64, 68, 2), "overlap"),
            (call(Collective::AllToAll, 64, 72, 2), "overlap"),
            (call(Collective::Gather, 64, 64, 2).with_root(1), "overlap"),
            (call(Collective::Scatter, 0, 64, 2).with_root(1), "sendbuff is null"),
            (call(Collective::AllReduce, 64, 64, 2).with_bias(ptr::without_provenance(68)), "bias 0x44"),
            (call(Collective::Reduce, 64, 64, 2).with_bias(ptr::without_provenance(128)), "only all_reduce"),
            (call(Collective::Reduce, 64, 64, 2).with_scale(Scalar::At(ptr::null())), "scalar is null"),
            (call(Collective::Reduce, 64, 64, 2).with_scale(Scalar::of(1f32)).with_op(ReduceOp::Max), "only a sum"),
            (call(Collective::AllGather, 64, 128, usize::MAX / 2), "count"),
            (call(Collective::AllGather, 64, usize::MAX - 3, 1), "recvbuff"),
        ] {
            let error = call.validate(1, 4).unwrap_err();
            assert_eq!(error.kind(), crate::ErrorKind::InvalidArgument);
            assert!(error.message().contains(expected), "{error}");
        }
    }

    #[test]
    fn what_nccl_allows_is_allowed() {
        for call in [
            call(Collective::AllReduce, 0, 0, 0),
            call(Collective::Broadcast, 0, 64, 8),
            call(Collective::Reduce, 64, 0, 8),
            call(Collective::AllGather, 72, 64, 2),
            call(Collective::ReduceScatter, 64, 72, 2),
            call(Collective::ReduceScatter, 64, 64, 2),
            call(Collective::AllToAll, 64, 64, 2),
            call(Collective::Gather, 64, 0, 2),
            call(Collective::Gather, 72, 64, 2).with_root(1),
            call(Collective::Scatter, 0, 64, 2),
            call(Collective::Scatter, 64, 72, 2).with_root(1),
        ] {
            assert_eq!(call.validate(1, 4), Ok(()), "{call:?}");
        }
    }
}
