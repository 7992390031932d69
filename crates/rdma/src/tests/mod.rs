//! The tests under `soft_roce` need the guest of `.ci/with-soft-roce`. The others need no device.

mod scheduler;
mod soft_roce;
mod stream;

use oxccl_core::Settings;

/// `variables` are `NAME=value`, joined by spaces. The first of a name stands.
pub fn settings(variables: &str) -> Settings {
    let value = |asked: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(asked)?.strip_prefix('='));
    Settings::parse(|asked| value(asked).map(str::to_owned)).unwrap()
}
