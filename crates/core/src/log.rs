//! Messages to standard error.

use std::fmt::Arguments;
use std::io::Write;

use crate::Settings;

/// Prints something that the user must see whatever the settings.
pub fn warn(message: Arguments<'_>) {
    print("WARN", message);
}

/// Prints a detail, if `NCCL_DEBUG` asks for details.
pub fn info(settings: &Settings, message: Arguments<'_>) {
    if settings.verbose {
        print("INFO", message);
    }
}

fn print(level: &str, message: Arguments<'_>) {
    // One write, so that the lines of several ranks do not mix. A closed stderr is no reason to fail.
    let line = format!("oxccl[{}] {level} {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
