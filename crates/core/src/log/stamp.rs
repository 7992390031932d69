//! The time at the head of a line.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::settings::syntax::Syntax;

const MAX_FORMAT_BYTES: usize = 255;

/// A format of `strftime`'s, in which `%1f` to `%9f` are fractions of a second and `_` is a space.
pub struct StampFormat;

impl Syntax for StampFormat {
    type Value = String;

    const VERBATIM: bool = true;

    fn parse(&self, text: &str) -> Option<String> {
        (text.len() <= MAX_FORMAT_BYTES).then(|| text.trim_end_matches(['\r', '\n']).to_owned())
    }

    fn expected(&self) -> String {
        format!("a format for strftime of at most {MAX_FORMAT_BYTES} bytes")
    }

    fn show(&self, format: &String) -> String {
        format.clone()
    }
}

/// The local time at `since_epoch`. It is empty if that cannot be told.
pub fn stamp(format: &str, since_epoch: Duration) -> String {
    let format = CString::new(for_strftime(format, since_epoch.subsec_nanos())).unwrap_or_default();
    let (seconds, mut time, mut text) = (since_epoch.as_secs() as _, MaybeUninit::uninit(), [0_u8; 1024]);
    // SAFETY: the pointers are to live locals.
    if format.is_empty() || unsafe { libc::localtime_r(&seconds, time.as_mut_ptr()) }.is_null() {
        return String::new();
    }
    // SAFETY: `localtime_r` has filled `time`, the format ends in a zero, and `text` has the length given.
    let length = unsafe { libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), time.as_ptr()) };
    String::from_utf8_lossy(&text[..length]).into_owned()
}

fn for_strftime(format: &str, nanoseconds: u32) -> String {
    let fraction = format!("{nanoseconds:09}");
    let expand = |part: &str| {
        (1..=9).fold(part.replace('_', " "), |part, digits| part.replace(&format!("%{digits}f"), &fraction[..digits]))
    };
    format.split("%%").map(expand).collect::<Vec<_>>().join("%%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fractions_and_underscores_are_expanded() {
        // In the middle of 2001, so that the year and the second are the same in every time zone.
        let time = Duration::new(992_000_007, 4_567_890);
        assert_eq!(stamp("[%Y_%S.%3f] ", time), "[2001 27.004] ");
        assert_eq!(stamp("%9f %1f %%3f", time), "004567890 0 %3f");
        assert_eq!(stamp("", time), "");
    }
}
