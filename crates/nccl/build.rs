//! Gives the library the name by which programs ask the loader for NCCL.

use std::path::PathBuf;

const SONAME: &str = "libnccl.so.2";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `nodelete`: a communicator's threads may outlive the last `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME},-z,nodelete");

    // A program linked with `-lnccl` looks for a file of that name, and Cargo has no way to ask for one.
    // The link is a convenience, so an unusual target directory goes without.
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    if let Some(profile_dir) = out_dir.ancestors().find(|dir| dir.ends_with("build")).and_then(|dir| dir.parent()) {
        let _ = std::os::unix::fs::symlink("libnccl.so", profile_dir.join(SONAME));
    }
}
