//! The settings that steer the planner, which parses them itself.

use super::{Reader, Source};

const NAMES: [&str; 5] = ["OXCCL_ORDER", "NCCL_ALGO", "NCCL_PROTO", "NCCL_RINGS", "RCCL_TREES"];

/// Each one's text, and where that is defined.
#[derive(Clone, Debug, PartialEq)]
pub struct Planning([Option<(String, Source)>; NAMES.len()]);

impl Planning {
    pub(super) fn read(vars: &mut Reader) -> Self {
        Self(NAMES.map(|name| vars.unparsed(name, (name == "OXCCL_ORDER").then_some("fixed"))))
    }

    /// One of them.
    pub fn get(&self, name: &str) -> Option<&(String, Source)> {
        self.0[NAMES.iter().position(|known| *known == name)?].as_ref()
    }
}
