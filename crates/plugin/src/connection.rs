//! One of a plugin's one-way connections, and the memory that is registered with it.

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};

use oxccl_core::{Direction, Result, Segment, error};
use oxccl_transport::Memory;
use rustc_hash::FxHashMap;

use crate::abi::{self, Code, Opaque};
use crate::context::{Context, ignore};
use crate::library::Plugin;
use crate::lock;

/// Dropping it deregisters its memory and closes it, whatever is under way.
pub struct Connection {
    context: Arc<Context>,
    direction: Direction,
    state: Arc<Mutex<State>>,
}

/// The lock keeps a thread that deregisters memory apart from the one that polls.
struct State {
    plugin: &'static Plugin,
    raw: Opaque,
    handles: FxHashMap<PinId, Opaque>,
}

/// Names one registration with a connection: a region, and a segment of it.
pub type PinId = (u64, usize);

/// The channel's own buffer, which stays registered until the connection closes.
pub const OWN_BUFFER: PinId = (0, 0);

/// Memory within one registration, with the plugin's handle for that.
#[derive(Clone, Copy)]
pub struct Pinned {
    pub memory: Memory,
    pub handle: Opaque,
}

/// A send, receive or flush that is under way.
#[derive(Clone, Copy)]
pub struct Request {
    raw: Opaque,
    is_receive: bool,
}

/// Deregisters a region from a connection, if that is still open.
pub struct Unpinner(Weak<Mutex<State>>);

impl Connection {
    pub fn new(context: Arc<Context>, raw: Opaque, direction: Direction) -> Self {
        let state = State { plugin: context.plugin, raw, handles: FxHashMap::default() };
        Self { context, direction, state: Arc::new(Mutex::new(state)) }
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn max_send_bytes(&self) -> usize {
        self.context.device.max_send_bytes
    }

    pub fn unpinner(&self) -> Unpinner {
        Unpinner(Arc::downgrade(&self.state))
    }

    /// The handle of an earlier [`Self::pin`].
    pub fn handle(&self, id: PinId) -> Option<Opaque> {
        lock(&self.state).handles.get(&id).copied()
    }

    /// Registers a segment: by its dma-buf if that works, and else by its addresses.
    ///
    /// # Safety
    /// It stays allocated until it is unpinned or the connection is dropped, and is under 2 GiB before version 8.
    pub unsafe fn pin(&self, id: PinId, segment: &Segment, is_on_device: bool) -> Result<Opaque> {
        let (plugin, mut state) = (self.context.plugin, lock(&self.state));
        let (start, len) = (std::ptr::with_exposed_provenance_mut(segment.range.start), segment.range.len());
        let (kind, mut handle) = (if is_on_device { abi::DEVICE } else { abi::HOST }, Opaque::NULL);
        let by_dma_buf = plugin.table.reg_mr_dma_buf.filter(|_| self.context.device.memory_kinds & abi::DMA_BUF != 0);
        let is_pinned = by_dma_buf.zip(segment.dma_buf.as_ref()).is_some_and(|(register, (file, offset))| {
            // SAFETY: the caller's promise.
            let call = || unsafe { register(state.raw, start, len, kind, *offset, file.as_raw_fd(), &mut handle) };
            self.call_on_gpu("regMrDmaBuf", call).map_err(|error| ignore(Err(error))).is_ok()
        });
        if !is_pinned {
            // SAFETY: the form is the version's, and the rest is the caller's promise.
            self.call_on_gpu("regMr", || unsafe {
                match plugin.version {
                    ..8 => (plugin.table.reg_mr.v6)(state.raw, start, len as c_int, kind, &mut handle),
                    8.. => (plugin.table.reg_mr.v8)(state.raw, start, len, kind, &mut handle),
                }
            })?;
        }
        state.handles.insert(id, handle);
        Ok(handle)
    }

    /// Starts a send or a receive, by the connection's direction. If the plugin cannot yet, it is asked again later.
    ///
    /// # Safety
    /// The memory is pinned here and stays so until the request ends. It is within the device's limit, and the
    /// connection has fewer than its most requests.
    pub unsafe fn start(&self, Pinned { memory, mut handle }: Pinned) -> Result<Option<Request>> {
        const TAG: c_int = 0;
        let (plugin, state) = (self.context.plugin, lock(&self.state));
        let (Plugin { table, version, .. }, raw, mut request) = (plugin, state.raw, Opaque::NULL);
        let (mut at, mut len, mut short_len) = (memory.at(0), memory.len, memory.len as c_int);
        let (mut tag, mut unprofiled, is_receive) = (TAG, Opaque::NULL, self.direction == Direction::Recv);
        // SAFETY: the form is the version's, and the rest is the caller's promise.
        plugin.call(if is_receive { "irecv" } else { "isend" }, || unsafe {
            let request = &raw mut request;
            match (is_receive, version) {
                (false, ..9) => (table.isend.v6)(raw, at, short_len, TAG, handle, request),
                (false, 9) => (table.isend.v9)(raw, at, len, TAG, handle, request),
                (false, 10..) => (table.isend.v10)(raw, at, len, TAG, handle, unprofiled, request),
                (true, ..9) => (table.irecv.v6)(raw, 1, &mut at, &mut short_len, &mut tag, &mut handle, request),
                (true, 9) => (table.irecv.v9)(raw, 1, &mut at, &mut len, &mut tag, &mut handle, request),
                (true, 10..) => {
                    (table.irecv.v10)(raw, 1, &mut at, &mut len, &mut tag, &mut handle, &mut unprofiled, request)
                }
            }
        })?;
        Ok(request.if_ready().map(|raw| Request { raw, is_receive }))
    }

    /// Makes what a receive has written visible to the GPU. With no request, it already is.
    ///
    /// # Safety
    /// As for [`Self::start`].
    pub unsafe fn flush(&self, Pinned { memory, mut handle }: Pinned) -> Result<Option<Request>> {
        let (plugin, state) = (self.context.plugin, lock(&self.state));
        let (mut at, mut len, mut request) = (memory.at(0), memory.len as c_int, Opaque::NULL);
        if let Some(flush) = plugin.table.iflush {
            // SAFETY: the caller's promise.
            let call = || unsafe { flush(state.raw, 1, &mut at, &mut len, &mut handle, &mut request) };
            self.call_on_gpu("iflush", call)?;
        }
        Ok(request.if_ready().map(|raw| Request { raw, is_receive: false }))
    }

    /// Whether a request has ended. If so, and it is a receive, the number is how many bytes came.
    ///
    /// # Safety
    /// It is this connection's, and has neither ended nor failed.
    pub unsafe fn test(&self, request: Request) -> Result<Option<usize>> {
        let (plugin, state) = (self.context.plugin, lock(&self.state));
        let (mut is_done, mut len) = (0, 0);
        // SAFETY: the caller's promise.
        plugin.call("test", || unsafe { (plugin.table.test)(request.raw, &mut is_done, &mut len) })?;
        if is_done == 0 || !request.is_receive {
            return Ok((is_done != 0).then_some(0));
        }
        if let Some(consumed) = plugin.table.irecv_consumed {
            // SAFETY: this call is for a receive that has ended.
            plugin.call("irecvConsumed", || unsafe { consumed(state.raw, 1, request.raw) })?;
        }
        len.try_into().map(Some).map_err(|_| error!(System, "the network plugin {} received {len} bytes", plugin.name))
    }

    /// For the calls in which a plugin may use the GPU's driver.
    fn call_on_gpu(&self, function: &str, call: impl FnOnce() -> Code) -> Result<()> {
        self.context.worker.run_here(|| self.context.plugin.call(function, call))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (plugin, mut state) = (self.context.plugin, lock(&self.state));
        state.unpin(|_| true);
        let (name, close) = match self.direction {
            Direction::Send => ("closeSend", plugin.table.close_send),
            Direction::Recv => ("closeRecv", plugin.table.close_recv),
        };
        let raw = state.raw;
        // SAFETY: it is open. An unpinner finds no handle from now on, and so does not use it.
        ignore(self.context.call(name, || unsafe { close(raw) }));
    }
}

impl Unpinner {
    /// No request uses the region any more.
    pub fn unpin(&self, region: u64) {
        if let Some(state) = self.0.upgrade() {
            lock(&state).unpin(|(owner, _)| owner == region);
        }
    }

    pub fn is_for(&self, connection: &Connection) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&connection.state)
    }
}

impl State {
    fn unpin(&mut self, is_chosen: impl Fn(PinId) -> bool) {
        for (_, handle) in self.handles.extract_if(|&id, _| is_chosen(id)) {
            // SAFETY: the connection is open while it has handles, and each is given back once.
            ignore(self.plugin.call("deregMr", || unsafe { (self.plugin.table.dereg_mr)(self.raw, handle) }));
        }
    }
}
