//! Tests on the kernel's Soft-RoCE. Every payload is checked.

/// Leaves the test, unless it runs in the guest.
macro_rules! in_guest {
    () => {
        if std::env::var_os("SOFT_ROCE_GUEST").is_none() {
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            let line = format!("skipped {test}: .ci/rdma runs it\n");
            return std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
        }
    };
}

mod failover;
mod faults;
mod segments;
mod spy;
mod support;
mod traffic;
