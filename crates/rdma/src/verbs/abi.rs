//! The constants and layouts of libibverbs that oxccl uses. Fields that it does not use are padding.

use std::ffi::{c_int, c_void};

pub const TRANSPORT_IB: c_int = 0;
pub const FORK_DISABLED: c_int = 0;
pub const PORT_ACTIVE: c_int = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;
pub const PORT_NEEDS_GRH: u8 = 1;

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 2;
pub const ACCESS_REMOTE_READ: u32 = 4;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub const RELIABLE_CONNECTION: c_int = 2;
pub const STATE_INIT: c_int = 1;
pub const STATE_READY_TO_RECEIVE: c_int = 2;
pub const STATE_READY_TO_SEND: c_int = 3;
pub const STATE_ERROR: c_int = 6;

/// The attributes that a move to each state sets.
pub const TO_INIT: c_int = 0x39;
pub const TO_READY_TO_RECEIVE: c_int = 0x12_9181;
pub const TO_READY_TO_SEND: c_int = 0x1_2e01;
pub const TO_ERROR: c_int = 1;

pub const WRITE: c_int = 0;
pub const WRITE_WITH_IMMEDIATE: c_int = 1;
pub const READ: c_int = 4;
pub const SIGNALED: u32 = 2;
pub const INLINE: u32 = 8;

pub const SUCCESS: c_int = 0;
pub const LOCAL_LENGTH_ERROR: c_int = 1;
pub const LOCAL_PROTECTION_ERROR: c_int = 4;
pub const FLUSHED: c_int = 5;
pub const REMOTE_INVALID_REQUEST: c_int = 9;
pub const REMOTE_ACCESS_ERROR: c_int = 10;

pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendRequest, *mut *mut SendRequest) -> c_int;
pub type PostReceive = unsafe extern "C" fn(*mut Qp, *mut ReceiveRequest, *mut *mut ReceiveRequest) -> c_int;
pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut Completion) -> c_int;
pub type RequestNotice = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;

/// The start of `ibv_device`.
#[repr(C)]
pub struct Device {
    _operations: [usize; 2],
    _node_type: c_int,
    pub transport: c_int,
}

/// The start of `ibv_context`. The calls of the data path are no symbols: the header reaches them through here.
#[repr(C)]
pub struct Context {
    _before: [usize; 12],
    pub poll_cq: PollCq,
    pub req_notify_cq: RequestNotice,
    _between: [usize; 12],
    pub post_send: PostSend,
    pub post_recv: PostReceive,
}

/// `ibv_pd`.
pub type Pd = c_void;
/// `ibv_cq`.
pub type Cq = c_void;

/// The start of `ibv_comp_channel`.
#[repr(C)]
pub struct CompletionChannel {
    _context: *mut Context,
    pub fd: c_int,
}

/// The start of `ibv_qp`.
#[repr(C)]
pub struct Qp {
    _pointers: [usize; 6],
    _handle: u32,
    pub number: u32,
}

/// `ibv_mr`.
#[repr(C)]
pub struct Mr {
    _pointers_and_length: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// `ibv_device_attr`.
#[derive(Default)]
#[repr(C)]
pub struct DeviceAttributes {
    _before: [u64; 18],
    pub max_reads_served: c_int,
    _more_limits: [c_int; 2],
    pub max_reads_issued: c_int,
    _between: [c_int; 16],
    _pkeys_and_delay: [u8; 3],
    pub ports: u8,
}

/// `ibv_port_attr`, with room for what later versions add.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PortAttributes {
    pub state: c_int,
    _max_mtu: c_int,
    pub mtu: c_int,
    pub gids: c_int,
    _limits_and_counters: [u32; 4],
    pub pkeys: u16,
    pub lid: u16,
    _subnet: [u8; 7],
    pub width: u8,
    pub speed: u8,
    _physical_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    _later: [u32; 8],
}

/// `ibv_gid`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

/// `ibv_global_route`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct GlobalRoute {
    pub gid: Gid,
    pub flow_label: u32,
    pub source_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// `ibv_ah_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Path {
    pub route: GlobalRoute,
    pub lid: u16,
    pub service_level: u8,
    pub path_bits_and_rate: [u8; 2],
    pub is_global: u8,
    pub port: u8,
}

/// `ibv_qp_cap`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub send_parts: u32,
    pub receive_parts: u32,
    pub inline_bytes: u32,
}

/// `ibv_qp_init_attr`.
#[repr(C)]
pub struct QpRecipe {
    pub context: usize,
    pub send_cq: *mut Cq,
    pub receive_cq: *mut Cq,
    pub shared_queue: usize,
    pub capacity: Capacity,
    pub kind: c_int,
    pub signals_all: c_int,
}

/// `ibv_qp_attr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct QpAttributes {
    pub state: c_int,
    pub current_state: c_int,
    pub mtu: c_int,
    pub migration_and_qkey: [u32; 2],
    pub receive_psn: u32,
    pub send_psn: u32,
    pub peer_number: u32,
    pub access: u32,
    pub capacity: Capacity,
    pub path: Path,
    pub other_path: Path,
    pub pkey_index: u16,
    pub other_pkey_and_draining: [u8; 4],
    pub reads_issued: u8,
    pub reads_served: u8,
    pub not_ready_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retries: u8,
    pub not_ready_retries: u8,
    pub other_port_and_timeout: [u8; 2],
    pub rate_limit: u32,
}

/// `ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Part {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// `ibv_send_wr`, as a write or a read.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct SendRequest {
    pub id: u64,
    pub next: *mut SendRequest,
    pub parts: *mut Part,
    pub part_count: c_int,
    pub opcode: c_int,
    pub flags: u32,
    /// Big-endian.
    pub immediate: u32,
    pub remote_address: u64,
    pub rkey: u32,
    pub other_kinds: [u64; 9],
}

/// `ibv_recv_wr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ReceiveRequest {
    pub id: u64,
    pub next: *mut ReceiveRequest,
    pub parts: *mut Part,
    pub part_count: c_int,
}

/// `ibv_wc`. After a failure only the id, the status and the vendor's error are valid.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Completion {
    pub id: u64,
    pub status: c_int,
    _opcode: c_int,
    pub vendor_error: u32,
    _len: u32,
    /// Big-endian.
    pub immediate: u32,
    _source: [u32; 5],
}
