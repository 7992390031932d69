//! The structs of the headers, field for field. `tests/abi/layouts.rs` holds both sides to the same offsets.

#![allow(dead_code, reason = "fields that oxccl ignores still take their places")]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// How every versioned struct starts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Preamble {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
}

/// `ncclConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CommConfig {
    pub preamble: Preamble,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    pub trafficClass: c_int,
    pub commName: *const c_char,
    pub collnetEnable: c_int,
    pub CTAPolicy: c_int,
    pub shrinkShare: c_int,
    pub nvlsCTAs: c_int,
    pub nChannelsPerNetPeer: c_int,
    pub nvlinkCentricSched: c_int,
    pub graphUsageMode: c_int,
    pub numRmaCtx: c_int,
    pub maxP2pPeers: c_int,
    pub graphStreamOrdering: c_int,
    pub launchOrderImplicit: c_int,
    pub numRmaSig: c_int,
    pub rmaEagerInit: c_int,
    pub hostCftMode: c_int,
    pub nvlsHostMode: c_int,
}

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CollConfig {
    pub preamble: Preamble,
    pub ext: *mut c_void,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub nvlsCTAs: c_int,
    pub cgaClusterSize: c_int,
    pub algSelection: *const c_char,
    pub forceAlgSelection: c_int,
    pub CTAPolicy: c_int,
    pub userProfilerTag: u64,
    pub launchCompletionEvent: *mut c_void,
}

/// `ncclSimInfo_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SimInfo {
    pub preamble: Preamble,
    pub estimatedTime: f32,
}

/// `ncclEncryptionConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EncryptionConfig {
    pub preamble: Preamble,
    pub mode: c_int,
    pub psk: *const c_char,
}

/// `ncclCommProperties_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Properties {
    pub preamble: Preamble,
    pub rank: c_int,
    pub nRanks: c_int,
    pub cudaDev: c_int,
    pub nvmlDev: c_int,
    pub deviceApiSupport: bool,
    pub multimemSupport: bool,
    pub ginType: c_int,
    pub nLsaTeams: c_int,
    pub hostRmaSupport: bool,
    pub railedGinType: c_int,
    pub commHash: u64,
    pub ginMinStride: c_int,
    pub ginConnectionType: c_int,
    pub ginSupport: [bool; 64],
    pub devCommRuntimeVersionSize: usize,
    pub cftSupport: bool,
    pub cftMulticastSupport: bool,
    pub cftCountedSupport: bool,
}

/// `ncclWaitSignalDesc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct WaitDesc {
    pub opCnt: c_int,
    pub peer: c_int,
    pub sigIdx: c_int,
    pub ctx: c_int,
}

/// `ncclTeam_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Team {
    pub nRanks: c_int,
    pub rank: c_int,
    pub stride: c_int,
}

/// `ncclDevCommRequirements_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DevCommRequirements {
    pub preamble: Preamble,
    pub resourceRequirementsList: *const ResourceRequirements,
    pub teamRequirementsList: *const TeamRequirements,
    pub lsaMultimem: u8,
    pub barrierCount: c_int,
    pub lsaBarrierCount: c_int,
    pub railGinBarrierCount: c_int,
    pub lsaLLA2ABlockCount: c_int,
    pub lsaLLA2ASlotCount: c_int,
    pub ginForceEnable: u8,
    pub ginContextCount: c_int,
    pub ginSignalCount: c_int,
    pub ginCounterCount: c_int,
    pub ginConnectionType: c_int,
    pub ginExclusiveContexts: u8,
    pub ginQueueDepth: c_int,
    pub ginTrafficClass: c_int,
    pub worldGinBarrierCount: c_int,
    pub ginStrongSignalsRequired: u8,
    pub ginVaSignalsRequired: u8,
    pub ginCustomStride: c_int,
    pub ginType: c_int,
    pub useRuntimeVersion: u8,
    pub cftCaps: c_int,
    pub cftBarrierCount: c_int,
    pub ginCustomArray: *const c_int,
    pub ginCustomArrayCount: c_int,
}

/// `ncclDevResourceRequirements_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ResourceRequirements {
    pub next: *const Self,
    pub bufferSize: usize,
    pub bufferAlign: usize,
    pub outBufferHandle: *mut u32,
    pub ginSignalCount: c_int,
    pub ginCounterCount: c_int,
    pub outGinSignalStart: *mut u32,
    pub outGinCounterStart: *mut u32,
}

/// `ncclTeamRequirements_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TeamRequirements {
    pub next: *const Self,
    pub team: Team,
    pub multimem: u8,
    pub outMultimemHandle: *mut u64,
}
