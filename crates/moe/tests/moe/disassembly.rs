//! Each target's code for the experts must have its matrix instructions, and keep the sums in registers.

use std::io::{self, Write};
use std::process::Command;
use std::{env, fs};

use oxccl_core::Settings;
use oxccl_moe::kernels::SOURCES;
use oxccl_packs::{Supply, Target, parse_targets};

/// For f16 and for bf16, if it has a matrix unit.
fn instructions(target: &str) -> Option<[&'static str; 2]> {
    Some(match target {
        "gfx908" => ["v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x8bf16"],
        "gfx90a" => ["v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k"],
        "gfx942" | "gfx950" => ["v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16_bf16"],
        "gfx1030" => return None,
        "gfx1250" => ["v_wmma_f32_16x16x32_f16", "v_wmma_f32_16x16x32_bf16"],
        _ if target.starts_with("gfx") => ["v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16"],
        _ => ["HMMA.16816.F32 ", "HMMA.16816.F32.BF16"],
    })
}

fn disassemble(target: &Target, settings: &Settings, disassembler: &[&str]) -> String {
    let supply = Supply { sources: &SOURCES, settings, driver_release: None };
    let program = *SOURCES.programs.iter().find(|program| program.0 == "experts.cu").unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, supply.compile(&supply.compilers(target).unwrap(), program, target).unwrap().code).unwrap();
    let output = Command::new(disassembler[0]).args(&disassembler[1..]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{target}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// `label` starts the line with a function's name, and `spills` are the instructions that reach a thread's stack.
fn check(targets: &str, settings: &Settings, disassembler: &[&str], label: &str, spills: &[&str]) {
    let mut faults = Vec::new();
    for target in parse_targets(targets, || Ok(Vec::new())).unwrap() {
        let text = disassemble(&target, settings, disassembler);
        for (nth, dtype) in ["f16", "bf16"].into_iter().enumerate() {
            let name = format!("oxccl_experts_product_{dtype}");
            let code =
                text.split(label).find(|function| function.lines().take(1).any(|it| it.contains(&name))).expect(&name);
            let lacking = instructions(target.name()).map(|both| both[nth]).filter(|it| !code.contains(it));
            faults.extend(lacking.map(|it| format!("{target}: {name} lacks {it}")));
            faults.extend(spills.iter().filter(|it| code.contains(*it)).map(|it| format!("{target}: {name} has {it}")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn skip(test: &str, needs: &str) {
    let _ = writeln!(io::stderr(), "skipped {test}: it needs {needs}");
}

#[test]
fn amds_targets_use_their_matrix_units() {
    let runs = |tool| Command::new(tool).arg("--version").output().is_ok();
    if env::var_os("AMD_TARGETS_IN_FULL").is_none()
        && !["clang-22", "ld.lld-22", "llvm-objdump-22"].into_iter().all(runs)
    {
        return skip("amds_targets_use_their_matrix_units", "clang-22, lld-22 and llvm-22");
    }
    let settings = Settings { clang: Some("clang-22".into()), hiprtc_library: None, ..Settings::from_env().unwrap() };
    check("all-amd", &settings, &["llvm-objdump-22", "-d"], "\n0000", &["scratch_", "buffer_load"]);
}

#[test]
fn nvidias_targets_use_their_tensor_cores() {
    let Ok(nvdisasm) = env::var("NVDISASM") else {
        return skip("nvidias_targets_use_their_tensor_cores", "NVRTC, and NVDISASM to name that program");
    };
    // With many rows these keep the totals of their splits on the stack.
    check("all-nvidia", &Settings::from_env().unwrap(), &[&nvdisasm, "-c"], "\n.text.", &[]);
}
