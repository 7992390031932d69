//! Compiles for AMD's GPUs with clang, and reads the instructions. `docs/kernels.md` says what this covers.

use std::io::{self, Write};
use std::process::Command;
use std::{env, fs};

use oxccl_core::Settings;
use oxccl_packs::{Source, Sources, Supply, Target, parse_targets};

use super::{GIN, RELAY, SOURCES};

const PROBE: Source = ("probe.cu", include_str!("probe.cu"));

/// A list of the targets for which every program is checked. With it set, nothing is skipped.
const IN_FULL: &str = "AMD_TARGETS_IN_FULL";

/// The kernels that move data in bulk, by a part of their names.
const BULK: [&str; 5] = ["_staged_", "_direct_", "_transfers", "_relay", "_norm_alone_"];

/// What LLVM's memory model for a family asks at system scope. Each text is words that one instruction must have.
struct Family {
    wave: u8,
    /// The flag's load, and what must follow it.
    acquire: &'static [&'static str],
    /// What must come between the data's store and the flag's, and that.
    release: &'static [&'static str],
    /// What lets a wave's stores finish.
    drain: &'static str,
    clock: &'static str,
}

fn family(target: &str) -> Family {
    const VMCNT: &str = "s_waitcnt vmcnt(0)";
    const VSCNT: &str = "s_waitcnt_vscnt 0x0";
    const STORECNT: &str = "s_wait_storecnt 0x0";
    let cdna = |acquire, release| Family { wave: 64, acquire, release, drain: VMCNT, clock: "s_memrealtime" };
    let rdna = |acquire, release, drain, clock| Family { wave: 32, acquire, release, drain, clock };
    match target {
        "gfx906" | "gfx908" => cdna(&["global_load glc", VMCNT, "buffer_wbinvl1_vol"], &[VMCNT, "global_store"]),
        "gfx90a" => cdna(
            &["global_load glc", VMCNT, "buffer_invl2", "buffer_wbinvl1_vol"],
            &["buffer_wbl2", VMCNT, "global_store"],
        ),
        "gfx942" | "gfx950" => cdna(
            &["global_load sc0 sc1", VMCNT, "buffer_inv sc0 sc1"],
            &["buffer_wbl2 sc0 sc1", VMCNT, "global_store sc0 sc1"],
        ),
        _ if target.starts_with("gfx12") => rdna(
            &["global_load SCOPE_SYS", "s_wait_loadcnt 0x0", "global_inv SCOPE_SYS"],
            &["global_wb SCOPE_SYS", STORECNT, "global_store SCOPE_SYS"],
            STORECNT,
            "s_sendmsg_rtn_b64 REALTIME",
        ),
        _ => rdna(
            &["global_load glc", VMCNT, "buffer_gl1_inv", "buffer_gl0_inv"],
            &[VSCNT, "global_store"],
            VSCNT,
            if target.starts_with("gfx11") { "s_sendmsg_rtn_b64 REALTIME" } else { "s_memrealtime" },
        ),
    }
}

struct Function {
    name: String,
    /// Each one's offset and text. That of a branch ends with its target's offset.
    instructions: Vec<(u64, String, Option<u64>)>,
}

impl Function {
    fn has_in_order(&self, wanted: &[&str]) -> bool {
        let mut texts = self.instructions.iter().map(|(_, text, _)| text);
        wanted.iter().all(|words| texts.any(|text| words.split(' ').all(|word| text.contains(word))))
    }

    /// The innermost loops that have two 16-byte loads or more, and such a store. Those that make a call are for ragged
    /// buffers and rare types, except in the lone norm, all of whose loops have one between their ends.
    fn hot_loops(&self) -> Vec<Vec<&str>> {
        let backward = self.instructions.iter().filter_map(|&(at, _, to)| Some(to.filter(|&to| to <= at)?..=at));
        let within = |range: &std::ops::RangeInclusive<u64>| {
            Vec::from_iter(self.instructions.iter().filter(|it| range.contains(&it.0)).map(|it| &*it.1))
        };
        let wide = |texts: &[&str], kind: &str| {
            let forms = [format!("global_{kind}_dwordx4"), format!("global_{kind}_b128")];
            texts.iter().filter(|text| forms.iter().any(|form| text.starts_with(form))).count()
        };
        let is_hot = |texts: &[&str]| {
            let calls = texts.iter().any(|text| text.starts_with("s_swappc") || text.starts_with("s_swap_pc"));
            wide(texts, "load") >= 2 && wide(texts, "store") >= 1 && (!calls || self.name.contains("_norm_alone_"))
        };
        let hot = Vec::from_iter(backward.filter(|range| is_hot(&within(range))));
        let is_innermost =
            |it: &&_| !hot.iter().any(|other| other != *it && it.contains(other.start()) && it.contains(other.end()));
        hot.iter().filter(is_innermost).map(within).collect()
    }
}

fn disassemble(code: &[u8]) -> Vec<Function> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, code).unwrap();
    let output = Command::new("llvm-objdump-22").arg("-d").arg(file.path()).output().expect("llvm-22 is installed");
    assert!(output.status.success(), "{output:?}");
    let hex = |digits: &str| u64::from_str_radix(digits, 16).unwrap();
    let (mut functions, mut start) = (Vec::<Function>::new(), 0);
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        if let Some((address, name)) = line.strip_suffix(">:").and_then(|label| label.split_once(" <")) {
            start = hex(address);
            functions.push(Function { name: name.into(), instructions: Vec::new() });
        } else if let (Some((text, remark)), Some(function)) = (line.split_once("// "), functions.last_mut()) {
            let to = remark.strip_suffix('>').and_then(|it| it.rsplit_once("+0x")).map(|(_, offset)| hex(offset));
            function.instructions.push((hex(remark.split(':').next().unwrap()) - start, text.trim().into(), to));
        }
    }
    functions
}

/// Each kernel's value of `key` in the metadata, which is MessagePack: the number itself if that is below 128.
fn metadata<'a>(code: &'a [u8], key: &'a str) -> impl Iterator<Item = u8> {
    code.windows(key.len() + 1).filter_map(|bytes| Some(bytes.strip_prefix(key.as_bytes())?[0]))
}

/// All that is wrong with `code`.
fn faults(code: &[u8], target: &str) -> Vec<String> {
    let (family, mut faults) = (family(target), Vec::new());
    let mut require =
        |holds: bool, place: &str, what: &str| faults.extend((!holds).then(|| format!("{place}: {what}")));
    require(metadata(code, ".wavefront_size").min() == Some(family.wave), "metadata", "wave");
    require(metadata(code, ".vgpr_spill_count").max() == Some(0), "metadata", "spills");
    for function in disassemble(code) {
        let (name, has) = (&*function.name, |wanted: &[&str]| function.has_in_order(wanted));
        let converts =
            |instruction, targets: &[&str]| has(&[instruction]) == targets.iter().any(|it| target.starts_with(it));
        match name {
            "acquire" => require(has(family.acquire), name, "acquire"),
            "release" => require(has(&[&["global_store"], family.release].concat()), name, "release"),
            "barrier" => require(has(&["global_store", family.drain, "s_barrier"]), name, "drain"),
            "clock" => require(has(&[family.clock]), name, "clock"),
            "f16" => require(!has(&["_mixlo_"]) && !has(&["_mixhi_"]), name, "rounding"),
            "bf16" => require(converts("v_cvt_pk_bf16_f32", &["gfx950", "gfx1250"]), name, "conversion"),
            "ocp" => require(converts("v_cvt_pk_fp8_f32", &["gfx950", "gfx12"]), name, "conversion"),
            "fnuz" => require(converts("v_cvt_pk_fp8_f32", &["gfx942"]), name, "conversion"),
            _ => {}
        }
        if !name.starts_with("oxccl_") || !BULK.iter().any(|part| name.contains(part)) {
            continue;
        }
        if !name.contains("_alone_") {
            require(has(family.acquire), name, "acquire");
            require(has(family.release), name, "release");
        }
        let loops = function.hot_loops();
        require(!loops.is_empty(), name, "16-byte accesses");
        let is_scratch =
            |text: &&str| ["scratch_", "buffer_load", "buffer_store"].iter().any(|it| text.starts_with(it));
        require(!loops.iter().flatten().any(is_scratch), name, "scratch");
    }
    faults
}

fn faults_of(sources: &Sources, program: Source, target: &str) -> Vec<String> {
    let settings = Settings { clang: Some("clang-22".into()), hiprtc_library: None, ..Settings::from_env().unwrap() };
    let (supply, gpu) =
        (Supply { sources, settings: &settings, driver_release: None }, Target::of_gpu(target).unwrap());
    faults(&supply.compile(&supply.compilers(&gpu).unwrap(), program, &gpu).unwrap().code, target)
}

fn skips(test: &str) -> bool {
    let runs = |tool| Command::new(tool).arg("--version").output().is_ok();
    let skips = env::var_os(IN_FULL).is_none() && !["clang-22", "ld.lld-22", "llvm-objdump-22"].into_iter().all(runs);
    if skips {
        let _ = writeln!(io::stderr(), "skipped {test}: it needs clang-22, lld-22 and llvm-22");
    }
    skips
}

fn check(targets: &str, programs: &[Source]) {
    let mut all = Vec::new();
    for target in parse_targets(targets, || Ok(Vec::new())).unwrap() {
        for &program in programs {
            all.extend(
                faults_of(&SOURCES, program, target.name()).iter().map(|it| format!("{target}, {}, {it}", program.0)),
            );
        }
    }
    assert!(all.is_empty(), "{all:#?}");
}

#[test]
fn the_small_programs_are_right_for_every_target() {
    if !skips("the_small_programs_are_right_for_every_target") {
        check("all-amd", &[PROBE, RELAY, GIN]);
    }
}

#[test]
fn every_program_is_right() {
    if !skips("every_program_is_right") {
        check(&env::var(IN_FULL).unwrap_or("gfx942".into()), &[&SOURCES.programs[..], &[PROBE]].concat());
    }
}

#[test]
fn each_check_notices_its_fault() {
    if skips("each_check_notices_its_fault") {
        return;
    }
    let spoilt = |edits: &[(&str, &str)], program, target| {
        let mut sources = SOURCES.clone();
        for (right, wrong) in edits {
            assert!(sources.headers.iter().any(|(_, text)| text.contains(right)), "no header has {right}");
            sources.headers.iter_mut().for_each(|(_, text)| *text = text.replace(right, wrong).leak());
        }
        faults_of(&sources, program, target).join("\n")
    };
    let notices = |faults: String, wanted: &[&str]| assert!(wanted.iter().all(|it| faults.contains(it)), "{faults}");

    let narrow_scope = ("__HIP_MEMORY_SCOPE_SYSTEM", "__HIP_MEMORY_SCOPE_AGENT");
    let relaxed = [
        ("__ATOMIC_ACQUIRE, __HIP", "__ATOMIC_RELAXED, __HIP"),
        ("__ATOMIC_RELEASE, __HIP", "__ATOMIC_RELAXED, __HIP"),
    ];
    let orders = ["acquire: acquire", "release: release"];
    ["gfx90a", "gfx942", "gfx1201"].into_iter().for_each(|it| notices(spoilt(&[narrow_scope], PROBE, it), &orders));
    ["gfx908", "gfx1100"].into_iter().for_each(|it| notices(spoilt(&relaxed, PROBE, it), &orders));

    let others = [
        ("  finish_stores();", ""),
        ("__builtin_amdgcn_s_memrealtime", "__builtin_readcyclecounter"),
        ("asm(\"\" : \"+v\"(value));", ""),
        ("defined(__gfx950__) || defined(__gfx1250__)", "0"),
        ("#if defined(__gfx942__)", "#if defined(__gfx950__)"),
    ];
    notices(
        spoilt(&others, PROBE, "gfx950"),
        &["drain", "clock", "bf16: conversion", "ocp: conversion", "fnuz: conversion"],
    );
    notices(spoilt(&others, PROBE, "gfx1100"), &["rounding"]);

    let unpacked = (
        "*(OXCCL_GLOBAL NativeVector*)at = __builtin_bit_cast(NativeVector, v);",
        "store_relaxed((uint64_t*)at, v.words[0]), store_relaxed((uint64_t*)at + 1, v.words[2]);",
    );
    let unstreamed = (
        "__builtin_nontemporal_store(__builtin_bit_cast(NativeVector, v), (OXCCL_GLOBAL NativeVector*)at);",
        unpacked.1,
    );
    let faults = spoilt(&[narrow_scope, unpacked, unstreamed], RELAY, "gfx942");
    notices(faults, &["oxccl_relay: acquire", "oxccl_relay: release", "oxccl_relay: 16-byte"]);

    let few_registers =
        ("amdgpu_flat_work_group_size(1, threads)", "amdgpu_flat_work_group_size(1, threads), amdgpu_num_vgpr(24)");
    notices(spoilt(&[few_registers], RELAY, "gfx1201"), &["metadata: spills", "oxccl_relay: scratch"]);
}
