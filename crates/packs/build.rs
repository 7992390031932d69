//! Builds `runner/main.rs`, the small program that the library carries. Stable Cargo cannot depend on a program.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=runner/main.rs");
    let given = |name| env::var(name).expect("Cargo sets it");
    let mut rustc = Command::new(given("RUSTC"));
    rustc.args(["runner/main.rs", "--edition=2024", "-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"]);
    rustc.args(["--crate-name=runner", "--target", &given("TARGET"), "--out-dir", &given("OUT_DIR")]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    // A cross build needs its flags for linking. Others, such as a sanitizer's, would need the standard library.
    for flag in given("CARGO_ENCODED_RUSTFLAGS").split('\x1f').map(|flag| flag.trim_start_matches("-C")) {
        if ["linker=", "link-arg=", "link-args="].iter().any(|name| flag.starts_with(name)) {
            rustc.args(["-C", flag]);
        }
    }
    assert!(rustc.status().expect("rustc runs").success(), "the compilers' runner did not build");
}
