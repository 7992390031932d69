//! The names that the loader sees.

use std::process::Command;

use crate::support::{Program, library, succeed};

const NCCL_NAMES: &str = include_str!("nccl-2.32-exports.txt");
const HEADER: &str = include_str!("../../../../include/nccl.h");

#[test]
fn the_soname_is_nccls() {
    let dynamic_section = succeed(Command::new("readelf").arg("-d").arg(library())).stdout;
    assert!(dynamic_section.lines().any(|line| line.contains("SONAME") && line.contains("[libnccl.so.2]")));
}

#[test]
fn the_exports_are_nccls_and_ours_with_their_aliases() {
    assert_eq!(NCCL_NAMES.lines().count(), 97);
    let names = NCCL_NAMES.lines().chain(["oxcclBarrier", "oxcclCommInitFromEnv"]);
    let mut expected: Vec<_> = names.flat_map(|name| [name.to_owned(), format!("p{name}")]).collect();
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library())).stdout;
    let mut exported: Vec<_> = symbols.lines().filter_map(|line| line.split(' ').next_back()).collect();
    expected.sort();
    exported.sort();
    assert_eq!(exported, expected);
}

#[test]
fn every_name_that_the_header_lacks_says_that_it_is_not_built() {
    let missing = NCCL_NAMES.lines().filter(|name| !HEADER.contains(&format!(" {name}(")));
    let stderr = succeed(Program::build("not_built.c").command().args(missing)).stderr;
    assert!(stderr.contains("ncclTeamWorld is not built yet"), "a function with no result code must speak up");
}
