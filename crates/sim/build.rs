//! Keeps `dlclose` from unmapping the library, whose threads and thread-exit hooks outlive any handle to it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
}
