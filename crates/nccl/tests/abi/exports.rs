//! The names that the loader sees.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::{Program, compiler, library, source, succeed};

const NCCL_NAMES: &str = include_str!("nccl-2.32-exports.txt");
const RCCL_NAMES: &str =
    "ncclAlltoAllv ncclAllToAll ncclAllToAllv ncclAllReduceWithBias rcclGetCollImplInfo rcclGetAlgoName";
const OUR_NAMES: &str = "oxcclAllReduceRmsNorm oxcclBarrier oxcclCommInitFromEnv oxcclCommLostRanks
    oxcclExpertsCreate oxcclExpertsDestroy oxcclExpertsRouted oxcclExpertsGrouped oxcclExpertsCheck
    oxcclMoeCreate oxcclMoeDestroy oxcclMoeExpertsOf oxcclMoeSizes oxcclMoeForward
    oxcclMoeDispatchSend oxcclMoeDispatchCount oxcclMoeDispatchRecv oxcclMoeCombineSend oxcclMoeCombineRecv";
const DEVICE_HEADER: &str = include_str!("../../../../include/nccl_device/host.h");

/// Those with C linkage.
fn exported() -> BTreeSet<String> {
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library())).stdout;
    symbols
        .lines()
        .filter_map(|line| line.split(' ').next_back())
        .filter(|name| !name.starts_with("_Z12ncclCommDump"))
        .map(str::to_owned)
        .collect()
}

/// The names in `text` that have our prefixes and are followed by `end`.
fn names_before(end: char, text: &str) -> impl Iterator<Item = &str> {
    let words = text.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_');
    let is_ours = |name: &&str| ["nccl", "rccl", "oxccl"].iter().any(|it| name.trim_start_matches('p').starts_with(it));
    words.filter_map(move |word| word.strip_suffix(end)).filter(is_ours)
}

#[test]
fn the_soname_is_nccls() {
    let dynamic_section = succeed(Command::new("readelf").arg("-d").arg(library())).stdout;
    assert!(dynamic_section.lines().any(|line| line.contains("SONAME") && line.contains("[libnccl.so.2]")));
}

#[test]
fn the_build_links_the_names_that_programs_load() {
    let profile_dir = library().ancestors().nth(2).unwrap().to_owned();
    for name in ["libnccl.so.2", "librccl.so", "librccl.so.1"] {
        assert_eq!(profile_dir.join(name).read_link().unwrap().as_os_str(), "libnccl.so", "{name}");
    }
}

#[test]
fn the_exports_are_nccls_rccls_and_ours_with_their_aliases() {
    assert_eq!(NCCL_NAMES.lines().count(), 97);
    let names = [NCCL_NAMES, RCCL_NAMES, OUR_NAMES].into_iter().flat_map(str::split_whitespace);
    assert_eq!(exported(), names.flat_map(|name| [name.to_owned(), format!("p{name}")]).collect());
}

#[test]
fn the_headers_declare_the_exports_and_nothing_else() {
    let text = succeed(compiler("c11").args(["-E", "-P", "-DFOR_RCCL"]).arg(source("headers.c"))).stdout;
    let declarations = text.split("static void constants").next().unwrap();
    let aliases = names_before(';', declarations).filter(|name| name.starts_with('p'));
    assert_eq!(exported(), names_before('(', declarations).chain(aliases).map(str::to_owned).collect());
}

#[test]
fn rccls_dump_has_cpp_linkage() {
    succeed(&mut Program::build_with(compiler("c++11"), "dump.cpp").command());
}

#[test]
fn what_the_headers_call_not_built_says_so() {
    let names = names_before('(', DEVICE_HEADER.split_once("---- Not built ----").unwrap().1);
    let names: Vec<_> = names.collect();
    assert_eq!(names.len(), 7);
    let stderr = succeed(Program::build("not_built.c").command().args(names)).stderr;
    assert!(stderr.contains("ncclTeamCft is not built yet"), "a function with no result code must speak up");
}
