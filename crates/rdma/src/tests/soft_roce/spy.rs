//! The real libibverbs behind a table that records its calls, and fails those that a test chooses.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::{iter, ptr};

use rustix::io::Errno;

use crate::verbs::Verbs;
use crate::verbs::abi::*;

/// What the calling thread has done through [`verbs`].
#[derive(Default)]
pub struct Spy {
    /// The chains that reached the device, whole or in part.
    pub chains: Vec<Vec<Seen>>,
    /// Decides the fate of each chain.
    pub judge: Option<Box<Judge>>,
    /// The objects that were made, less those that were destroyed.
    pub objects: isize,
    pub registrations: usize,
    /// So many set-up calls succeed, and then all fail.
    pub calls_left: Option<usize>,
    /// The offset and descriptor of each dma-buf. If it is there, they are accepted, which Soft-RoCE would not do.
    pub dma_bufs: Option<Vec<(u64, c_int)>>,
}

pub type Judge = dyn FnMut(&[Seen]) -> Fate;

/// One request.
#[derive(Clone, Copy, Debug)]
pub struct Seen {
    pub lane: usize,
    pub opcode: c_int,
    /// None if it has no part at all.
    pub local: Option<Part>,
    pub remote_address: usize,
    pub rkey: u32,
}

impl Seen {
    pub fn len(&self) -> usize {
        self.local.map_or(0, |part| part.len as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Posted,
    /// The post fails after so many of its requests were taken.
    Refused {
        taken: usize,
    },
    /// It never leaves.
    Dropped,
    /// It arrives, and never completes.
    Unconfirmed,
}

thread_local!(static SPY: RefCell<Spy> = RefCell::default());
static REAL_POST: OnceLock<PostSend> = OnceLock::new();

pub fn with<T>(look: impl FnOnce(&mut Spy) -> T) -> T {
    SPY.with_borrow_mut(look)
}

pub fn judge(judge: impl FnMut(&[Seen]) -> Fate + 'static) {
    with(|spy| spy.judge = Some(Box::new(judge)));
}

/// The requests with `opcode` since the last call.
pub fn take(opcode: c_int) -> Vec<Seen> {
    with(|spy| spy.chains.drain(..).flatten().filter(|seen| seen.opcode == opcode).collect())
}

fn real() -> &'static Verbs {
    Verbs::get().unwrap()
}

/// Counts a set-up call, and returns whether it may succeed.
fn allow() -> bool {
    let calls_left = with(|spy| spy.calls_left.inspect(|&left| spy.calls_left = Some(left.saturating_sub(1))));
    calls_left != Some(0)
}

macro_rules! making {
    ($function:expr, ($($argument:ident: $kind:ty),*) -> $object:ty $(, $count:ident)?) => {{
        unsafe extern "C" fn make($($argument: $kind),*) -> *mut $object {
            // SAFETY: the arguments are the caller's.
            let object = if allow() { unsafe { $function($($argument),*) } } else { ptr::null_mut() };
            with(|spy| {
                spy.objects += isize::from(!object.is_null());
                $(spy.$count += usize::from(!object.is_null());)?
            });
            object
        }
        make
    }};
}

macro_rules! destroying {
    ($function:ident, $object:ty) => {{
        unsafe extern "C" fn destroy(object: *mut $object) -> c_int {
            // SAFETY: the argument is the caller's.
            let status = unsafe { (real().$function)(object) };
            with(|spy| spy.objects -= isize::from(status == 0));
            status
        }
        destroy
    }};
}

pub fn verbs() -> &'static Verbs {
    static VERBS: OnceLock<Verbs> = OnceLock::new();
    VERBS.get_or_init(|| Verbs {
        ibv_open_device: open_device,
        ibv_modify_qp: modify_qp,
        ibv_reg_dmabuf_mr: Some(register_dma_buf),
        ibv_reg_mr_iova2: Some(making!(
            real().ibv_reg_mr_iova2.unwrap(),
            (domain: *mut Pd, start: usize, len: usize, address: u64, access: u32) -> Mr,
            registrations
        )),
        ibv_create_comp_channel: making!(real().ibv_create_comp_channel, (context: *mut Context) -> CompletionChannel),
        ibv_create_cq: making!(
            real().ibv_create_cq,
            (context: *mut Context, depth: c_int, tag: usize, events: *mut CompletionChannel, vector: c_int) -> Cq
        ),
        ibv_create_qp: making!(real().ibv_create_qp, (domain: *mut Pd, recipe: *mut QpRecipe) -> Qp),
        ibv_dereg_mr: destroying!(ibv_dereg_mr, Mr),
        ibv_destroy_comp_channel: destroying!(ibv_destroy_comp_channel, CompletionChannel),
        ibv_destroy_cq: destroying!(ibv_destroy_cq, Cq),
        ibv_destroy_qp: destroying!(ibv_destroy_qp, Qp),
        ..real().clone()
    })
}

unsafe extern "C" fn open_device(device: *mut Device) -> *mut Context {
    // SAFETY: the argument is the caller's, and nobody else has the context yet.
    unsafe {
        let context = (real().ibv_open_device)(device);
        if let Some(context) = context.as_mut() {
            REAL_POST.get_or_init(|| context.post_send);
            context.post_send = post_send;
        }
        context
    }
}

unsafe extern "C" fn modify_qp(queue_pair: *mut Qp, attributes: *mut QpAttributes, mask: c_int) -> c_int {
    // SAFETY: the arguments are the caller's.
    if allow() { unsafe { (real().ibv_modify_qp)(queue_pair, attributes, mask) } } else { Errno::INVAL.raw_os_error() }
}

unsafe extern "C" fn register_dma_buf(
    pd: *mut Pd,
    offset: u64,
    len: usize,
    start: u64,
    fd: c_int,
    access: u32,
) -> *mut Mr {
    let is_accepted = with(|spy| spy.dma_bufs.as_mut().map(|seen| seen.push((offset, fd))).is_some());
    // SAFETY: the arguments are the caller's.
    unsafe {
        match is_accepted {
            true => verbs().ibv_reg_mr_iova2.unwrap()(pd, start as usize, len, start, access),
            false => real().ibv_reg_dmabuf_mr.unwrap()(pd, offset, len, start, fd, access),
        }
    }
}

unsafe extern "C" fn post_send(queue_pair: *mut Qp, first: *mut SendRequest, refused: *mut *mut SendRequest) -> c_int {
    // SAFETY: the caller's chain is whole, and it does not look at it again.
    unsafe {
        let chain: Vec<_> =
            iter::successors(Some(first), |&at| Some((*at).next).filter(|next| !next.is_null())).collect();
        let see = |request: SendRequest| Seen {
            lane: request.id as usize,
            opcode: request.opcode,
            local: (request.part_count > 0).then(|| *request.parts),
            remote_address: request.remote_address as usize,
            rkey: request.rkey,
        };
        let seen: Vec<_> = chain.iter().map(|&request| see(*request)).collect();
        let fate = with(|spy| spy.judge.as_mut().map_or(Fate::Posted, |judge| judge(&seen)));
        let (taken, status) = match fate {
            Fate::Posted | Fate::Unconfirmed => (chain.len(), 0),
            Fate::Refused { taken } => (taken, Errno::NOMEM.raw_os_error()),
            Fate::Dropped => (0, 0),
        };
        if let Some(&last) = chain[..taken].last() {
            (*last).next = ptr::null_mut();
            (*last).flags &= if fate == Fate::Unconfirmed { !SIGNALED } else { u32::MAX };
            with(|spy| spy.chains.push(seen[..taken].to_vec()));
            if let failure @ 1.. = REAL_POST.get().unwrap()(queue_pair, first, refused) {
                return failure;
            }
        }
        status
    }
}
