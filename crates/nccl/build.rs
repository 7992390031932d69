//! Gives the library the names by which programs ask the linker and the loader for NCCL and RCCL.

use std::path::PathBuf;

const SONAME: &str = "libnccl.so.2";
const LINKS: [&str; 3] = [SONAME, "librccl.so", "librccl.so.1"];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `nodelete`: a communicator's threads may outlive the last `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME},-z,nodelete");

    // Programs look for files of these names, and Cargo has no way to ask for them.
    // The links are a convenience, so an unusual target directory goes without.
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    if let Some(profile_dir) = out_dir.ancestors().find(|dir| dir.ends_with("build")).and_then(|dir| dir.parent()) {
        for name in LINKS {
            let _ = std::os::unix::fs::symlink("libnccl.so", profile_dir.join(name));
        }
    }
}
