//! What `ncclCollConfig_t` asks of one collective.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use oxccl::Result;
use oxccl::raw::Call;
use oxccl_core::ensure;

use crate::config::{max_blocks, switch, zero_ctas};
use crate::layout::CollConfig;
use crate::versioned::{MAGIC, Versioned, field};

/// A `cudaEvent_t`.
pub type Event = NonNull<c_void>;

/// NCCL's kernels for symmetric windows, to which our direct path corresponds.
const WINDOW_FAMILY: &str = "symk";
/// How the names of NCCL's other algorithms start. None of those is ever used here.
const OTHER_FAMILIES: [&str; 5] = ["ring", "tree", "pat", "nvls", "collnet"];

/// Changes `call` as `config` asks, and returns the event to record after it.
///
/// # Safety
/// `config` starts with the number of its bytes that can be read, and its selection is null or a C string.
pub unsafe fn apply(config: *const CollConfig, call: &mut Call) -> Result<Option<Event>> {
    // SAFETY: the caller's promise.
    let config = unsafe { Versioned::new("config", config, MAGIC, "NCCL_COLLCONFIG_INITIALIZER")? };
    call.zero_ctas = zero_ctas(config.get(field!(CollConfig, CTAPolicy)))?;
    if let Some(limit) = max_blocks(config.get(field!(CollConfig, maxCTAs)))? {
        call.max_blocks = limit.try_into().unwrap_or(u16::MAX);
    }
    let is_forced = switch("forceAlgSelection", config.get(field!(CollConfig, forceAlgSelection)))?.unwrap_or(true);
    if let Some(selection) = config.get(field!(CollConfig, algSelection)).filter(|text| !text.is_null()) {
        // SAFETY: the caller's promise.
        let selection = unsafe { CStr::from_ptr(selection) }.to_string_lossy();
        let ignores_windows = excludes_windows(&selection);
        ensure!(
            ignores_windows.is_some() || !is_forced,
            InvalidArgument,
            "config.algSelection \"{selection}\" cannot be honoured: oxccl has none of NCCL's algorithms, and can only \
             exclude them; set config.forceAlgSelection to 0 to let it choose"
        );
        call.ignores_windows = ignores_windows.unwrap_or(false);
    }
    Ok(config.get(field!(CollConfig, launchCompletionEvent, since 23200)).and_then(NonNull::new))
}

/// Whether a selection rules the window path out, or `None` if it asks for more than exclusions.
fn excludes_windows(selection: &str) -> Option<bool> {
    if selection.trim().is_empty() {
        return Some(false);
    }
    selection.trim().strip_prefix('^')?.split(',').try_fold(false, |so_far, name| {
        let name = name.trim().trim_start_matches('^');
        let is_in = |family: &str| name.get(..family.len()).is_some_and(|start| start.eq_ignore_ascii_case(family));
        if is_in(WINDOW_FAMILY) { Some(true) } else { OTHER_FAMILIES.into_iter().any(is_in).then_some(so_far) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::Preamble;

    #[test]
    fn the_options_reach_the_call() {
        // SAFETY: every field is a number or a pointer.
        let mut config: CollConfig = unsafe { std::mem::zeroed() };
        config.preamble = Preamble { size: size_of::<CollConfig>(), magic: MAGIC, version: 23207 };
        for (limit, policy, selection, expected) in
            [(3, 2, c"^tree,SYMK_LL", (3, true, true)), (1 << 16, 1, c"^tree", (u16::MAX, false, false))]
        {
            (config.maxCTAs, config.CTAPolicy, config.algSelection) = (limit, policy, selection.as_ptr());
            let mut call = Call::barrier();
            // SAFETY: the config is whole, and its selection is a C string.
            assert_eq!(unsafe { apply(&config, &mut call) }, Ok(None));
            assert_eq!((call.max_blocks, call.zero_ctas, call.ignores_windows), expected);
        }
    }
}
