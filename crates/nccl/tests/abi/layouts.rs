//! The headers' structs and the library's both have NCCL's sizes and offsets.

#![allow(non_snake_case)]

#[path = "../../src/layout.rs"]
mod layout;

use std::fmt::Write;
use std::mem::offset_of;

use crate::support::{compiler, succeed};

/// Checks each Rust struct, and gives the same checks on its C twin as source.
macro_rules! layouts {
    ($($rust:ident, $c:ident, $size:literal: $($field:ident $offset:literal)*;)*) => {{
        let mut source = String::from("#include <nccl_device.h>\n");
        $(
            assert_eq!(size_of::<layout::$rust>(), $size, stringify!($rust));
            let name = stringify!($c);
            writeln!(source, "_Static_assert(sizeof({name}) == {}, \"\");", $size).unwrap();
            $(
                assert_eq!(offset_of!(layout::$rust, $field), $offset, stringify!($field));
                let (field, offset) = (stringify!($field), $offset);
                writeln!(source, "_Static_assert(offsetof({name}, {field}) == {offset}, \"\");").unwrap();
            )*
        )*
        source
    }};
}

#[test]
fn both_sides_have_nccls() {
    let source = layouts! {
        CommConfig, ncclConfig_t, 120:
            blocking 16 cgaClusterSize 20 minCTAs 24 maxCTAs 28 netName 32 splitShare 40 trafficClass 44 commName 48
            collnetEnable 56 CTAPolicy 60 shrinkShare 64 nvlsCTAs 68 nChannelsPerNetPeer 72 nvlinkCentricSched 76
            graphUsageMode 80 numRmaCtx 84 maxP2pPeers 88 graphStreamOrdering 92 launchOrderImplicit 96 numRmaSig 100
            rmaEagerInit 104 hostCftMode 108 nvlsHostMode 112;
        CollConfig, ncclCollConfig_t, 72:
            ext 16 minCTAs 24 maxCTAs 28 nvlsCTAs 32 cgaClusterSize 36 algSelection 40 forceAlgSelection 48 CTAPolicy 52
            userProfilerTag 56 launchCompletionEvent 64;
        SimInfo, ncclSimInfo_t, 24: estimatedTime 16;
        EncryptionConfig, ncclEncryptionConfig_t, 32: mode 16 psk 24;
        Properties, ncclCommProperties_t, 152:
            rank 16 nRanks 20 cudaDev 24 nvmlDev 28 deviceApiSupport 32 multimemSupport 33 ginType 36 nLsaTeams 40
            hostRmaSupport 44 railedGinType 48 commHash 56 ginMinStride 64 ginConnectionType 68 ginSupport 72
            devCommRuntimeVersionSize 136 cftSupport 144 cftMulticastSupport 145 cftCountedSupport 146;
        WaitDesc, ncclWaitSignalDesc_t, 16: opCnt 0 peer 4 sigIdx 8 ctx 12;
        DevCommRequirements, ncclDevCommRequirements_t, 136:
            resourceRequirementsList 16 teamRequirementsList 24 lsaMultimem 32 barrierCount 36 lsaBarrierCount 40
            railGinBarrierCount 44 lsaLLA2ABlockCount 48 lsaLLA2ASlotCount 52 ginForceEnable 56 ginContextCount 60
            ginSignalCount 64 ginCounterCount 68 ginConnectionType 72 ginExclusiveContexts 76 ginQueueDepth 80
            ginTrafficClass 84 worldGinBarrierCount 88 ginStrongSignalsRequired 92 ginVaSignalsRequired 93
            ginCustomStride 96 ginType 100 useRuntimeVersion 104 cftCaps 108 cftBarrierCount 112 ginCustomArray 120
            ginCustomArrayCount 128;
        ResourceRequirements, ncclDevResourceRequirements_t, 56:
            bufferSize 8 bufferAlign 16 outBufferHandle 24 ginSignalCount 32 ginCounterCount 36 outGinSignalStart 40
            outGinCounterStart 48;
        TeamRequirements, ncclTeamRequirements_t, 32: team 8 multimem 20 outMultimemHandle 24;
        Team, ncclTeam_t, 12: nRanks 0 rank 4 stride 8;
    };
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&file, source).unwrap();
    succeed(compiler("c11").args(["-fsyntax-only", "-DOXCCL_NO_CUDA_HEADERS"]).arg(file.path()));
}
