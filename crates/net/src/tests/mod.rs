//! Tests over loopback and Unix sockets. Those between network namespaces are in `crates/oxccl/tests/networks`.

mod addresses;
mod connections;
mod ids;
mod launchers;
mod set_up;

use oxccl_core::Settings;

use crate::UniqueId;

const LOOPBACK: (&str, &str) = ("NCCL_SOCKET_IFNAME", "lo");

/// Another stays unused, so that the matchmaker does not end when some test does.
fn new_id() -> UniqueId {
    [(); 2].map(|()| UniqueId::made_with(&settings(&[LOOPBACK]).socket).unwrap())[0]
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    let mut all = variables.to_vec();
    all.push(("OXCCL_TIMEOUT", "60"));
    Settings::parse(|asked| all.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.to_string())).unwrap()
}
