//! What `ncclConfig_t` asks of a communicator. Its other fields tune mechanisms of NCCL's or repeat settings, and are
//! ignored.

use std::ffi::c_int;

use oxccl::{Config, Result};
use oxccl_core::{Settings, ensure};

use crate::layout::CommConfig;
use crate::signals::{CONTEXTS, SIGNALS_PER_CONTEXT};
use crate::versioned::{MAGIC, Versioned, field};

/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

const POLICY_EFFICIENCY: c_int = 1;
const POLICY_ZERO: c_int = 2;

/// A communicator's options, which those split from it can inherit.
#[derive(Clone, Copy)]
pub struct Options {
    pub blocks: bool,
    zero_ctas: bool,
    max_blocks: Option<usize>,
}

impl Options {
    /// Those of a communicator that was given no config.
    pub fn unset() -> Result<Self> {
        Ok(Self { blocks: Settings::from_env()?.blocking.unwrap_or(true), zero_ctas: false, max_blocks: None })
    }

    /// # Safety
    /// `config` is null, or starts with the number of its bytes that can be read.
    pub unsafe fn read(config: *const CommConfig) -> Result<Self> {
        if config.is_null() {
            return Self::unset();
        }
        // SAFETY: the caller's promise.
        let config = unsafe { Versioned::new("config", config, MAGIC, "NCCL_CONFIG_INITIALIZER")? };
        up_to("numRmaCtx", config.get(field!(CommConfig, numRmaCtx, since 22900)), CONTEXTS)?;
        up_to("numRmaSig", config.get(field!(CommConfig, numRmaSig, since 23100)), SIGNALS_PER_CONTEXT)?;
        let blocks = switch("blocking", config.get(field!(CommConfig, blocking, since 21400)))?;
        Ok(Self {
            blocks: Settings::from_env()?.blocking.or(blocks).unwrap_or(true),
            zero_ctas: zero_ctas(config.get(field!(CommConfig, CTAPolicy, since 22700)))?,
            max_blocks: max_blocks(config.get(field!(CommConfig, maxCTAs, since 21700)))?,
        })
    }

    pub fn config(self) -> Config {
        let config = self.max_blocks.into_iter().fold(Config::new(), Config::max_blocks);
        if self.zero_ctas { config.zero_ctas() } else { config }
    }
}

/// A field that is 0 or 1.
pub fn switch(name: &str, value: Option<c_int>) -> Result<Option<bool>> {
    let Some(value) = if_set(value) else { return Ok(None) };
    ensure!(matches!(value, 0 | 1), InvalidArgument, "config.{name} is {value}, not 0 or 1");
    Ok(Some(value == 1))
}

/// The field `CTAPolicy`.
pub fn zero_ctas(policy: Option<c_int>) -> Result<bool> {
    let policy = if_set(policy).unwrap_or(0);
    let is_known = policy & !(POLICY_EFFICIENCY | POLICY_ZERO) == 0;
    ensure!(is_known, InvalidArgument, "config.CTAPolicy is {policy}, which is not made of NCCL_CTA_POLICY flags");
    Ok(policy & POLICY_ZERO != 0)
}

/// The field `maxCTAs`.
pub fn max_blocks(limit: Option<c_int>) -> Result<Option<usize>> {
    let Some(limit) = if_set(limit) else { return Ok(None) };
    ensure!(limit > 0, InvalidArgument, "config.maxCTAs is {limit}, but a kernel needs a block");
    Ok(Some(limit as usize))
}

/// Refuses a request for more than every communicator has.
fn up_to(name: &str, value: Option<c_int>, most: usize) -> Result<()> {
    let value = if_set(value).unwrap_or(0);
    let fits = usize::try_from(value).is_ok_and(|value| value <= most);
    ensure!(fits, InvalidArgument, "config.{name} {value} is out of range: it must be 0 to {most}");
    Ok(())
}

fn if_set(value: Option<c_int>) -> Option<c_int> {
    value.filter(|&value| value != UNSET)
}
