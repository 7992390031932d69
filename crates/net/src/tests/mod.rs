//! Tests over loopback and Unix sockets. Those between network namespaces are in `crates/oxccl/tests/networks`.

mod connections;

use oxccl_core::Settings;

fn settings(variables: &[(&str, &str)]) -> Settings {
    let mut all = variables.to_vec();
    all.push(("OXCCL_TIMEOUT", "60"));
    Settings::parse(|asked| all.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.to_string())).unwrap()
}
