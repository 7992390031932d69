//! One rank's part in a collective.

mod checks;

use std::ffi::c_void;
use std::ptr;

pub(crate) use self::checks::{MAX_BYTES, overlap, validate_range};
use crate::{ALL_REDUCE_RMSNORM, Collective, DataType, Element, Norm, ReduceOp};

/// A `cudaStream_t`. Null is the default stream, and the only one that host memory takes.
pub type StreamHandle = *mut c_void;

/// What a rank's input is multiplied by in a pre-multiplied sum: one element of the call's type.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scalar {
    /// The element's bytes, followed by zeros.
    Value([u8; 8]),
    /// Read when the call runs, which on a GPU is in stream order and at each replay.
    At(*const u8),
}

impl Scalar {
    /// A scalar that is known now.
    pub fn of<T: Element>(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self::Value(bytes)
    }

    /// The bytes of a scalar of `dtype`, followed by zeros.
    ///
    /// # Safety
    /// An address in it is that of such an element in host memory.
    pub unsafe fn read(self, dtype: DataType) -> [u8; 8] {
        let mut bytes = [0; 8];
        match self {
            Self::Value(value) => bytes = value,
            // SAFETY: the caller's promise, and no element has more than 8 bytes.
            Self::At(address) => unsafe { address.copy_to_nonoverlapping(bytes.as_mut_ptr(), dtype.size()) },
        }
        bytes
    }
}

/// The arguments of one collective on one rank, with NCCL's meanings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// The input. It may be null where this rank sends nothing.
    pub send: *const u8,
    /// The output. It may be null where this rank receives nothing.
    pub recv: *mut u8,
    /// Elements: those of one rank's part if the collective [has parts](Collective::has_parts), else of a buffer.
    pub count: usize,
    /// The type of the elements.
    pub dtype: DataType,
    /// The operator, for the collectives that reduce.
    pub op: ReduceOp,
    /// The root, for the collectives that have one.
    pub root: usize,
    /// The stream that orders the call, for memory that the GPU driver knows.
    pub stream: StreamHandle,
    /// Makes a sum a pre-multiplied one. All ranks have one or none does, but each has its own.
    pub scale: Option<Scalar>,
    /// Null, or `count` elements that an all-reduce adds to this rank's result before it is rounded. All ranks have one
    /// or none does, but each has its own.
    pub bias: *const u8,
    /// What an all-reduce ends with: see [`Self::all_reduce_rmsnorm`].
    pub norm: Option<Norm>,
    /// On a GPU, the copy engines move the data. All ranks must agree.
    pub zero_ctas: bool,
    /// On a GPU, the most blocks in this rank's kernel.
    pub max_blocks: u16,
    /// The buffers count as outside all windows, wherever they are.
    pub ignores_windows: bool,
}

impl Call {
    /// A call that sums, has root 0 and is on the null stream, until told otherwise.
    pub fn new(collective: Collective, send: *const u8, recv: *mut u8, count: usize, dtype: DataType) -> Self {
        let (op, stream, bias, max_blocks) = (ReduceOp::Sum, ptr::null_mut(), ptr::null(), u16::MAX);
        Self {
            collective,
            send,
            recv,
            count,
            dtype,
            op,
            root: 0,
            stream,
            scale: None,
            bias,
            norm: None,
            zero_ctas: false,
            max_blocks,
            ignores_windows: false,
        }
    }

    /// A barrier on the null stream.
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, ptr::null(), ptr::null_mut(), 0, DataType::U8)
    }

    /// The same call with another operator.
    #[must_use]
    pub fn with_op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    /// The same call with another root.
    #[must_use]
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// The same call on another stream.
    #[must_use]
    pub fn with_stream(self, stream: StreamHandle) -> Self {
        Self { stream, ..self }
    }

    /// The same call as a pre-multiplied sum.
    #[must_use]
    pub fn with_scale(self, scale: Scalar) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The same call with a bias.
    #[must_use]
    pub fn with_bias(self, bias: *const u8) -> Self {
        Self { bias, ..self }
    }

    /// The name used in messages.
    #[doc(hidden)]
    #[inline]
    pub fn name(&self) -> &'static str {
        if self.norm.is_some() { ALL_REDUCE_RMSNORM } else { self.collective.name() }
    }

    /// Such a call is local, and takes no call number.
    #[doc(hidden)]
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0 && self.collective != Collective::Barrier
    }

    /// Whether it has no scale, bias or norm.
    #[doc(hidden)]
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.scale.is_none() && self.bias.is_null() && self.norm.is_none()
    }

    /// The bytes in `count` elements. This and the next two are only meaningful once `validate` has passed.
    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The bytes that `rank` of `size` reads at `send`.
    #[doc(hidden)]
    #[inline]
    pub fn send_bytes(&self, rank: usize, size: usize) -> usize {
        match self.collective {
            Collective::Broadcast | Collective::Scatter if rank != self.root => 0,
            Collective::ReduceScatter | Collective::AllToAll | Collective::Scatter => self.bytes() * size,
            Collective::Barrier => 0,
            _ => self.bytes(),
        }
    }

    /// The bytes that `rank` of `size` writes at `recv`.
    #[doc(hidden)]
    #[inline]
    pub fn recv_bytes(&self, rank: usize, size: usize) -> usize {
        match self.collective {
            Collective::Reduce | Collective::Gather if rank != self.root => 0,
            Collective::AllGather | Collective::AllToAll | Collective::Gather => self.bytes() * size,
            Collective::Barrier => 0,
            _ => self.bytes(),
        }
    }
}
