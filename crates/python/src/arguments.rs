//! From Python's numbers and names to the Rust crate's calls.

use std::ptr;
use std::time::Duration;

use oxccl::background::Batch;
use oxccl::gpu::Gpu;
use oxccl::raw::{Call, Collective, Norm, Scalar, Transfer};
use oxccl::{Config, DataType, Device, Error, ErrorKind, ReduceOp, Result};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};

/// Collective, send, recv, count, type, operator and root.
pub type CallTuple<Name = PyBackedStr> = (Name, usize, usize, usize, Name, Name, usize);

/// Of an all-reduce with RMSNorm: the addresses of the input, the output, the old and the new residual, the weight and
/// the scale; and tokens, hidden size, epsilon, type and the output's type.
type NormedTuple = ([usize; 6], usize, usize, f32, PyBackedStr, PyBackedStr);

#[derive(FromPyObject)]
pub enum AnyCall {
    Plain(CallTuple),
    Normed(NormedTuple),
}

/// Whether it is a send, address, bytes and peer.
pub type TransferTuple = (bool, usize, usize, usize);

#[derive(FromPyObject)]
pub enum Scale {
    At(usize),
    Value(PyBackedBytes),
}

#[inline]
pub fn call((collective, send, recv, count, dtype, op, root): CallTuple<impl AsRef<str>>) -> Result<Call> {
    let (collective, dtype) = (self::collective(collective.as_ref())?, data_type(dtype.as_ref())?);
    let op = operator(op.as_ref())?;
    Ok(Call::new(collective, pointer(send), pointer(recv), count, dtype).with_op(op).with_root(root))
}

fn normed_call((buffers, tokens, hidden, epsilon, dtype, output_type): NormedTuple) -> Result<Call> {
    let [input, output, residual, residual_out, weight, scale] = buffers.map(pointer::<u8>);
    let norm = Norm::new(hidden, weight, epsilon, output, data_type(&output_type)?).with_scale(scale.cast());
    Call::all_reduce_rmsnorm(input, (residual, residual_out), tokens, data_type(&dtype)?, norm)
}

#[inline]
pub fn collective(name: &str) -> Result<Collective> {
    named("collective", Collective::ALL, Collective::name, name)
}

#[inline]
pub fn data_type(name: &str) -> Result<DataType> {
    named("type", DataType::ALL, DataType::name, name)
}

#[inline]
pub fn operator(name: &str) -> Result<ReduceOp> {
    named("op", ReduceOp::ALL, ReduceOp::name, name)
}

pub fn batch(calls: Vec<AnyCall>, transfers: &[TransferTuple], stream: usize, scale: Option<Scale>) -> Result<Batch> {
    let complete = |any| {
        let mut call = match any {
            AnyCall::Plain(tuple) => call(tuple)?,
            AnyCall::Normed(tuple) => normed_call(tuple)?,
        };
        call.stream = pointer(stream);
        call.scale = scale.as_ref().map(|scale| scale.of(call.dtype)).transpose()?;
        Ok(call)
    };
    let transfer = |&(is_send, address, bytes, peer): &TransferTuple| {
        let (buffer, dtype) = (pointer(address), DataType::U8);
        if is_send { Transfer::send(buffer, bytes, dtype, peer) } else { Transfer::recv(buffer, bytes, dtype, peer) }
    };
    let transfers = transfers.iter().map(|tuple| transfer(tuple).with_stream(pointer(stream))).collect();
    Ok(Batch { calls: calls.into_iter().map(complete).collect::<Result<_>>()?, transfers })
}

pub fn config(timeout: Option<Duration>, device: &str) -> Result<Config> {
    let config = timeout.into_iter().fold(Config::new(), Config::timeout);
    Ok(match (device, device.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok())) {
        ("auto", _) => config,
        ("cpu", _) => config.device(Device::Cpu),
        ("cuda", _) => config.device(Device::Gpu(Gpu::current()?)),
        (_, Some(ordinal)) => config.device(Device::Gpu(Gpu::new(ordinal)?)),
        _ => return Err(invalid(format!(r#"device is {device:?}, and not "auto", "cpu", "cuda" or "cuda:N""#))),
    })
}

#[inline]
pub fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

impl Scale {
    fn of(&self, dtype: DataType) -> Result<Scalar> {
        let mut value = [0; 8];
        match self {
            Self::At(address) => return Ok(Scalar::At(pointer(*address))),
            Self::Value(bytes) if bytes.len() == dtype.size() && bytes.len() <= value.len() => {
                value[..bytes.len()].copy_from_slice(bytes);
            }
            Self::Value(bytes) => {
                return Err(invalid(format!("a scale of {} bytes does not suit {dtype}", bytes.len())));
            }
        }
        Ok(Scalar::Value(value))
    }
}

#[inline]
fn named<T: Copy>(what: &str, all: &[T], name_of: fn(T) -> &'static str, name: &str) -> Result<T> {
    all.iter().copied().find(|&value| name_of(value) == name).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().copied().map(name_of)).join(", ");
        invalid(format!("{what} {name:?} is not one of {known}"))
    })
}
