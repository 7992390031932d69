//! The settings of RDMA.

use super::Reader;
use super::syntax::Flag;

/// How ranks use InfiniBand and RoCE.
#[derive(Clone, Debug, PartialEq)]
pub struct RdmaSettings {
    /// `NCCL_IB_DISABLE`.
    pub is_disabled: bool,
}

impl RdmaSettings {
    pub(super) fn read(vars: &mut Reader) -> Self {
        Self { is_disabled: vars.or("NCCL_IB_DISABLE", Flag, false) }
    }
}
