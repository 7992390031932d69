//! Completion queues and reliable queue pairs.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use oxccl_core::Result;
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::{Device, checked, made};

/// The most requests in one post.
pub const MAX_CHAIN: usize = 16;

/// A completion queue, with a descriptor to sleep on.
pub struct CompletionQueue {
    raw: NonNull<Cq>,
    events: NonNull<CompletionChannel>,
    device: Arc<Device>,
}

// SAFETY: the library locks the queue and the channel where it must.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, depth: usize) -> Result<Arc<Self>> {
        let (verbs, context) = (device.verbs, device.context.as_ptr());
        // SAFETY: the context is open, and the channel is destroyed only if no queue was made on it.
        let parts = made(unsafe { (verbs.ibv_create_comp_channel)(context) }).and_then(|events| unsafe {
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(events.as_ref().fd), true)
                .map_err(io::Error::from)
                .and_then(|()| made((verbs.ibv_create_cq)(context, depth as c_int, 0, events.as_ptr(), 0)))
                .inspect_err(|_| _ = (verbs.ibv_destroy_comp_channel)(events.as_ptr()))
                .map(|raw| (raw, events))
        });
        let (raw, events) = device.check("make a completion queue", parts)?;
        Ok(Arc::new(Self { raw, events, device: device.clone() }))
    }

    /// Appends all that it holds.
    pub fn drain(&self, found: &mut Vec<Completion>) -> Result<()> {
        const BATCH: usize = 16;
        loop {
            found.reserve(BATCH);
            let room = found.spare_capacity_mut().as_mut_ptr().cast();
            // SAFETY: the queue exists, and there is room for the batch.
            let count = unsafe { (self.device.operations().poll_cq)(self.raw.as_ptr(), BATCH as c_int, room) };
            let count = self.device.check("poll", usize::try_from(count).map_err(io::Error::other))?;
            // SAFETY: the call has written so many.
            unsafe { found.set_len(found.len() + count) };
            if count < BATCH {
                return Ok(());
            }
        }
    }

    /// A descriptor that the next completion makes readable. Those that are there already do not.
    pub fn arm(&self) -> Result<RawFd> {
        let (verbs, mut queue, mut context) = (self.device.verbs, ptr::null_mut(), ptr::null_mut());
        // SAFETY: both exist, and every event is acknowledged at once, which destroying the queue waits for.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.events.as_ptr(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
            let status = (self.device.operations().req_notify_cq)(self.raw.as_ptr(), 0);
            self.device.check("ask for a wake-up", checked(status))?;
            Ok(self.events.as_ref().fd)
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it.
        unsafe {
            (self.device.verbs.ibv_destroy_cq)(self.raw.as_ptr());
            (self.device.verbs.ibv_destroy_comp_channel)(self.events.as_ptr());
        }
    }
}

/// What the other end must know of a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    number: u32,
    /// Random, so that packets of an earlier connection with the same number are dropped.
    first_psn: u32,
}

/// One write or read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub opcode: c_int,
    pub local: Part,
    pub remote_address: u64,
    pub rkey: u32,
    pub immediate: u32,
}

/// One end of a reliable connection. Once it is dropped, the NIC touches no memory for it.
pub struct QueuePair {
    raw: NonNull<Qp>,
    pub endpoint: Endpoint,
    inline_bytes: u32,
    completions: Arc<CompletionQueue>,
}

// SAFETY: it belongs to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(completions: &Arc<CompletionQueue>, sends: usize, receives: usize) -> Result<Self> {
        let (device, cq) = (&completions.device, completions.raw.as_ptr());
        let create = |inline_bytes| {
            let (sends, receives) = (sends as u32, receives.max(1) as u32);
            let capacity = Capacity { sends, receives, send_parts: 1, receive_parts: 1, inline_bytes };
            let kind = RELIABLE_CONNECTION;
            let mut recipe =
                QpRecipe { context: 0, send_cq: cq, receive_cq: cq, shared_queue: 0, capacity, kind, signals_all: 0 };
            // SAFETY: the domain and the queue exist.
            made(unsafe { (device.verbs.ibv_create_qp)(device.domain.as_ptr(), &mut recipe) })
                .map(|raw| (raw, inline_bytes))
        };
        // No query says how much a NIC takes inline.
        let (raw, inline_bytes) = device.check("make a queue pair", create(88).or_else(|_| create(0)))?;
        // SAFETY: it has just been made.
        let number = unsafe { raw.as_ref() }.number;
        let endpoint = Endpoint { number, first_psn: RandomState::new().hash_one(number) as u32 & 0xff_ffff };
        Ok(Self { raw, endpoint, inline_bytes, completions: completions.clone() })
    }

    /// Takes it through its states until it can send to `peer`, over the path that `attributes` describe.
    pub fn connect(&mut self, attributes: &QpAttributes, peer: Endpoint) -> Result<()> {
        let attributes = QpAttributes {
            peer_number: peer.number,
            receive_psn: peer.first_psn,
            send_psn: self.endpoint.first_psn,
            access: ACCESS_REMOTE_WRITE | ACCESS_REMOTE_READ,
            ..*attributes
        };
        for (state, mask, action) in [
            (STATE_INIT, TO_INIT, "set up a queue pair"),
            (STATE_READY_TO_RECEIVE, TO_READY_TO_RECEIVE, "find a route to the peer's address"),
            (STATE_READY_TO_SEND, TO_READY_TO_SEND, "start a queue pair"),
        ] {
            let mut status = self.modify(QpAttributes { state, ..attributes }, mask);
            // On RoCE the kernel looks up the peer's MAC, and a busy fabric can lose that question.
            for _ in 0..2 {
                if status.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::TimedOut) {
                    status = self.modify(QpAttributes { state, ..attributes }, mask);
                }
            }
            self.completions.device.check(action, status)?;
        }
        Ok(())
    }

    /// Stops it for good. What has completed stays in the completion queue.
    pub fn halt(&mut self) {
        // Only a NIC that has stopped altogether refuses.
        let _ = self.modify(QpAttributes { state: STATE_ERROR, ..QpAttributes::default() }, TO_ERROR);
    }

    /// Posts `requests`, of which the last completes as `id`. After a failure some of them may be under way and none
    /// will complete, so the queue pair is of no further use. `may_inline` lets the CPU copy what short writes send.
    ///
    /// # Safety
    /// Their local memory may be read or written until then, or until the queue pair is dropped.
    pub unsafe fn post(&mut self, id: u64, requests: &[Request], may_inline: bool) -> io::Result<()> {
        let mut chain = [SendRequest::default(); MAX_CHAIN];
        let (last, first) = (chain[..requests.len()].len() - 1, chain.as_mut_ptr());
        for (index, request) in requests.iter().enumerate() {
            let is_inline = may_inline && (1..=self.inline_bytes).contains(&request.local.len);
            let link = SendRequest {
                id,
                next: if index == last { ptr::null_mut() } else { first.wrapping_add(index + 1) },
                parts: ptr::from_ref(&request.local).cast_mut(),
                // To some NICs a part of length 0 means 2 GiB.
                part_count: (request.local.len > 0).into(),
                opcode: request.opcode,
                flags: if index == last { SIGNALED } else { 0 } | if is_inline { INLINE } else { 0 },
                immediate: request.immediate.to_be(),
                remote_address: request.remote_address,
                rkey: request.rkey,
                ..SendRequest::default()
            };
            // SAFETY: the slice above has checked the index.
            unsafe { first.add(index).write(link) };
        }
        let post = self.completions.device.operations().post_send;
        // SAFETY: the chain is whole, the call only reads it, and the caller vouches for the memory.
        checked(unsafe { post(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }

    /// Makes room for one more write with an immediate value, which completes as `id`.
    pub fn expect(&mut self, id: u64) -> io::Result<()> {
        let mut request = ReceiveRequest { id, ..ReceiveRequest::default() };
        let post = self.completions.device.operations().post_recv;
        // SAFETY: the request names no memory.
        checked(unsafe { post(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    fn modify(&mut self, mut attributes: QpAttributes, mask: c_int) -> io::Result<()> {
        // SAFETY: the queue pair exists, and the pointer is to a live local.
        checked(unsafe { (self.completions.device.verbs.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask) })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it exists, and nothing else frees it.
        unsafe { (self.completions.device.verbs.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
