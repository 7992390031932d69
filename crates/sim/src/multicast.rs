//! Multicast objects. One is a `memfd` that lists, for each GPU, the memory that has been bound to it.
//!
//! Mapping one maps all of that memory somewhere else, so it must have been bound by then. The multicast addresses
//! themselves always fault: only the kernels' multimem calls can use them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use crate::abi::{Address, Error, Handle, Out, Result, lock, require};
use crate::device::{self, Gpu, MAX_GPUS, Machine};
use crate::memory::{Backing, Regions};
use crate::pages::Pages;
use crate::shareable::{GRANULARITY, Memory, require_granules};

/// The file starts with the count of its GPUs. Each GPU then has a list: its length plus one once the GPU has joined,
/// and four words for each binding.
const LIST_BYTES: usize = 64 << 10;

/// `CUmulticastObjectProp`.
#[repr(C)]
struct Properties {
    gpus: c_uint,
    bytes: usize,
    _handle_types_and_flags: [u64; 2],
}

/// What this process has bound, by object, GPU and offset. Others open it through `/proc`.
static BOUND: Mutex<BTreeMap<(Handle, Gpu, usize), Arc<Memory>>> = Mutex::new(BTreeMap::new());

/// The `nth` GPU's memory behind a multicast address, or zero after the last.
pub extern "C" fn copy_behind(address: Address, nth: c_int) -> Address {
    let regions = Regions::lock();
    let copies = regions.overlap(address, 1).and_then(|(region, end)| match &region.backing {
        Backing::Mapped(mapping) => Some((mapping.copies.as_ref()?, address - (end - region.bytes))),
        _ => None,
    });
    let (copies, offset) = copies.expect("a multimem instruction has a multicast address");
    copies.get(nth as usize).map_or(0, |copy| copy.start + offset)
}

/// Maps each GPU's memory.
pub fn copies_of(object: &Memory) -> Result<Vec<Pages>> {
    let copy = |(gpu, bindings)| {
        let pages = Pages::reserve(object.bytes, GRANULARITY)?;
        for nth in 0..bindings {
            let [process, descriptor, offset, bytes] = read(object, list(gpu) + 8 + 32 * nth)?;
            let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"));
            pages.replace(pages.start + offset, bytes, Some(&file.map_err(|_| Error::OPERATING_SYSTEM)?))?;
            pages.open(pages.start + offset, bytes)?;
        }
        Ok(pages)
    };
    members(object)?.into_iter().map(copy).collect()
}

/// Each GPU and the count of its bindings. A real driver blocks until all have joined.
fn members(object: &Memory) -> Result<Vec<(Gpu, usize)>> {
    let member = |gpu| read(object, list(gpu)).map(|[length]| Some((gpu, length.checked_sub(1)?))).transpose();
    let members = (0..MAX_GPUS).filter_map(member).collect::<Result<Vec<_>>>()?;
    require([members.len()] == read(object, 0)?).map(|()| members)
}

fn list(gpu: Gpu) -> usize {
    (1 + gpu) * LIST_BYTES
}

fn read<const N: usize>(object: &Memory, at: usize) -> Result<[usize; N]> {
    let mut words = [[0; 8]; N];
    object.file.read_exact_at(words.as_flattened_mut(), at as u64).map_err(|_| Error::OPERATING_SYSTEM)?;
    Ok(words.map(usize::from_ne_bytes))
}

fn write<const N: usize>(object: &Memory, at: usize, words: [usize; N]) -> Result {
    let words = words.map(usize::to_ne_bytes);
    object.file.write_all_at(words.as_flattened(), at as u64).map_err(|_| Error::OPERATING_SYSTEM)
}

fn object(handle: Handle) -> Result<Arc<Memory>> {
    Memory::get(handle).and_then(|memory| require(memory.is_multicast).map(|()| memory))
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastGetGranularity(bytes: Out<usize>, _: Option<&Properties>, _option: c_int) -> Result {
    bytes.set(GRANULARITY)
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastCreate(handle: Out<Handle>, properties: Option<&Properties>) -> Result {
    if !Machine::get()?.has_multicast {
        return Err(Error::NOT_SUPPORTED);
    }
    let properties = properties.filter(|given| given.gpus > 1).ok_or(Error::INVALID_VALUE)?;
    require_granules(0, properties.bytes)?;
    let object = Memory::multicast(properties.bytes)?;
    write(&object, 0, [properties.gpus as usize])?;
    handle.set(Arc::new(object).into_handle())
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastAddDevice(handle: Handle, ordinal: c_int) -> Result {
    let (object, list) = (object(handle)?, list(device::gpu(ordinal)?));
    require(read(&object, list)? == [0])?;
    write(&object, list, [1])
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastBindMem(
    handle: Handle,
    offset: usize,
    memory: Handle,
    from: usize,
    bytes: usize,
    _: u64,
) -> Result {
    let (object, memory) = (object(handle)?, Memory::get(memory)?);
    require_granules(offset, bytes)?;
    require(from == 0 && bytes <= memory.bytes && offset + bytes <= object.bytes)?;
    let member = members(&object)?.into_iter().find(|member| member.0 == memory.gpu);
    let (gpu, bindings) = member.filter(|member| 32 * (member.1 + 2) < LIST_BYTES).ok_or(Error::INVALID_VALUE)?;
    let binding = [std::process::id() as usize, memory.file.as_raw_fd() as usize, offset, bytes];
    write(&object, list(gpu) + 8 + 32 * bindings, binding)?;
    lock(&BOUND).insert((handle, gpu, offset), memory);
    write(&object, list(gpu), [bindings + 2])
}

#[unsafe(no_mangle)]
extern "C" fn cuMulticastUnbind(handle: Handle, ordinal: c_int, offset: usize, _bytes: usize) -> Result {
    lock(&BOUND).remove(&(handle, device::gpu(ordinal)?, offset)).map(drop).ok_or(Error::INVALID_VALUE)
}
