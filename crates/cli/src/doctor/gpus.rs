//! The driver, the kernel compiler and each GPU.

use std::env;
use std::path::Path;

use anyhow::Result;
use oxccl::Device;
use oxccl_core::{DeviceKind, Settings};
use oxccl_gpu::{Abilities, Gpu, Vendor, driver_absence, driver_version};

use super::finding::{Check, Finding};
use super::probe::{Message, Probe, doing, found};
use super::{amd, pci, try_to_write};
use crate::system::System;
use crate::units::bytes;

pub const WEDGED: &str = "look in dmesg for an Xid, and reset the GPU or reboot; OXCCL_DEVICE=cpu does without it. \
                          If the machine is only busy, raise --timeout";

/// By what the error says.
const REMEDIES: [(&str, &str); 9] = [
    ("CUDA_ERROR_SYSTEM_NOT_READY", "start nvidia-fabricmanager, in the driver's version"),
    (
        "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "libcuda.so.1 and the kernel's module differ in version: reboot after an upgrade",
    ),
    ("CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE", "take CUDA's compat folder out of LD_LIBRARY_PATH"),
    ("CUDA_ERROR_OUT_OF_MEMORY", "end what else uses the GPU (nvidia-smi lists it), and set ulimit -v unlimited"),
    ("CUDA_ERROR_DEVICE_UNAVAILABLE", "end the process that holds the GPU, or run nvidia-smi -c DEFAULT"),
    ("cuModuleLoadData", "set OXCCL_NVRTC_LIBRARY to an NVRTC that is no newer than the driver"),
    (
        "cannot compile the kernels",
        "set OXCCL_NVRTC_LIBRARY, or for AMD OXCCL_CLANG, to a compiler that knows this GPU",
    ),
    ("OXCCL_CUDA_LIBRARY", "correct OXCCL_CUDA_LIBRARY or unset it"),
    ("cannot use the CUDA driver", "install NVIDIA's driver for CUDA 12.0 or later, or set OXCCL_DEVICE=cpu"),
];

pub fn remedy(error: &str) -> &'static str {
    let otherwise = "see whether nvidia-smi works, and look in dmesg for an Xid; OXCCL_DEVICE=cpu does without the GPU";
    REMEDIES
        .iter()
        .chain(&amd::REMEDIES)
        .find(|(words, _)| error.contains(words))
        .map_or(otherwise, |(_, remedy)| remedy)
}

pub fn examine() -> Result<()> {
    let (settings, system) = (Settings::from_env()?, System::here());
    if settings.device == DeviceKind::Cpu {
        found(Check("gpus.driver").note("OXCCL_DEVICE is cpu, so GPUs are not used, and not checked"));
        return Ok(());
    }
    let may_be_amds = settings.device == DeviceKind::Hip || !pci::gpus(&system, pci::AMD).is_empty();
    doing(if may_be_amds { "starting the GPU's driver" } else { "starting the CUDA driver" });
    let count = if Device::current()? == Device::Cpu { 0 } else { Gpu::count()? };
    let chosen = env::var("CUDA_VISIBLE_DEVICES").ok();
    let driver = driver_version().map_err(|error| error.to_string());
    let is_amds = count > 0 && Gpu::new(0)?.vendor() == Vendor::Amd;
    if is_amds || count == 0 {
        let absence = (!is_amds).then(|| driver_absence(Vendor::Amd, &settings)).flatten();
        amd::unseen(&system, count, absence, |name| env::var(name).ok()).into_iter().for_each(found);
    }
    if !is_amds {
        unseen(&system, count, driver.as_ref().err(), chosen.as_deref()).into_iter().for_each(found);
    }
    let (Ok([major, minor]), 1..) = (driver, count) else { return Ok(()) };
    let module = system.text("sys/module/nvidia/version").map_or(String::new(), |version| format!(" {version}"));
    found(match is_amds {
        true => Check("gpus.driver").ok(format_args!("the runtime is HIP {major}.{minor}")),
        false => Check("gpus.driver").ok(format_args!("the driver{module} serves CUDA {major}.{minor}")),
    });

    doing("looking for kernel packs and a compiler");
    let (compiler, has_compiler) = compiler(&settings)?;
    found(compiler);
    doing("writing to the kernel cache");
    found(cache(settings.cache_dir.as_deref()));

    let mut can_share = count > 1;
    for ordinal in 0..count {
        doing(format_args!("opening GPU {ordinal}"));
        let gpu = Gpu::new(ordinal)?;
        let abilities = Abilities::of(gpu)?;
        can_share |= abilities.can_be_shared;
        describe(gpu, abilities, &settings)?.into_iter().for_each(found);
    }
    let trials = [(Probe::GpuTrial, has_compiler), (Probe::GpuHostsTrial, has_compiler && can_share)];
    trials.into_iter().filter(|(_, is_due)| *is_due).for_each(|(trial, _)| Message::Due(trial).send());
    Ok(())
}

/// The GPUs on the bus that are not among the `count` that the driver shows.
fn unseen(system: &System, count: usize, absence: Option<&String>, chosen: Option<&str>) -> Vec<Finding> {
    let (check, on_bus) = (Check("gpus.count"), pci::gpus(system, pci::NVIDIA).len());
    let why = absence.map_or(String::new(), |cause| format!(": {cause}"));
    let message = format_args!("the PCI bus has {on_bus} of NVIDIA's GPUs, and this process sees {count}{why}");
    let mut findings =
        match chosen {
            _ if on_bus == 0 && count == 0 => {
                vec![check.note(format_args!("there is no GPU, so ranks run on the CPU{why}"))]
            }
            _ if count >= on_bus => vec![],
            Some(chosen) => vec![check.note(format_args!("{message}; CUDA_VISIBLE_DEVICES is \"{chosen}\""))],
            // A container or a batch system gives a job some of them.
            None if count > 0 => vec![check.note(message)],
            None if system.path("proc/driver/nvidia").exists() => {
                vec![check.warning(
                    message,
                    "give the container its GPUs (docker run --gpus all), or ask the scheduler for one",
                )]
            }
            None => vec![check.warning(message, "install NVIDIA's driver, and load its kernel module")],
        };
    if count > 0 && !pci::gpus(system, pci::AMD).is_empty() {
        findings.push(Check("gpus.amd").note("AMD's GPUs are passed over for NVIDIA's; OXCCL_DEVICE=hip takes them"));
    }
    findings
}

/// Also whether every GPU can get its code.
fn compiler(settings: &Settings) -> Result<(Finding, bool)> {
    let (check, supply) = (Check("gpus.compiler"), oxccl_gpu::kernel_supply(settings));
    let (mut packs, mut refusals, mut unpacked) = (Vec::new(), Vec::new(), None);
    for target in crate::kernels::native_targets()? {
        match supply.packed(supply.sources.programs[0], &target, |refusal| refusals.push(refusal)) {
            Some((path, _)) => packs.push(path.display().to_string()),
            None => unpacked = Some(target),
        }
    }
    packs.dedup();
    let mut finding = check.ok(format_args!("the kernels come from {}", packs.join(" and ")));
    if let Some(target) = unpacked {
        let driver = supply.driver_release.unwrap_or(0);
        let install = match target.is_amd() {
            true => "install clang-22 and lld-22".into(),
            false => {
                format!("install NVRTC {driver}, from the CUDA toolkit or PyPI, and set OXCCL_NVRTC_LIBRARY to it")
            }
        };
        let remedy = format!("{install}; or bring a pack from `oxccl kernels build --targets {target}`");
        finding = match supply.compilers(&target) {
            Ok(all) => judge_compiler(&all[0].to_string(), all[0].cuda_release(), driver, &remedy),
            Err(error) => return Ok((check.problem(error, remedy), false)),
        };
    }
    let remedy = "build it again with `oxccl kernels build`, or remove it";
    Ok((refusals.first().map_or(finding, |refusal| check.warning(refusal, remedy)), true))
}

/// Its code needs one major release of CUDA, and the driver serves another.
fn judge_compiler(name: &str, needed: u32, served: u32, remedy: &str) -> Finding {
    let check = Check("gpus.compiler");
    match needed > served {
        true => check.warning(format_args!("{name} makes code that this driver may refuse"), remedy),
        false => check.ok(format_args!("{name} compiles the kernels")),
    }
}

fn cache(folder: Option<&Path>) -> Finding {
    let (check, remedy) = (Check("gpus.cache"), "set OXCCL_CACHE_DIR to a folder that can be written");
    let Some(folder) = folder else { return check.warning("without HOME, every process compiles the kernels", remedy) };
    match try_to_write(folder) {
        Ok(()) => check.ok(format_args!("compiled kernels are kept in {}", folder.display())),
        Err(cause) => {
            check.warning(format_args!("every process compiles the kernels, for {}: {cause}", folder.display()), remedy)
        }
    }
}

fn describe(gpu: Gpu, abilities: Abilities, settings: &Settings) -> Result<Vec<Finding>> {
    /// A communicator takes 50 MiB, and a context several hundred.
    const LITTLE_MEMORY: usize = 1 << 30;
    let (target, multiprocessors) = (gpu.target()?, abilities.multiprocessors);
    let (check, ordinal, free) = (Check("gpus.gpu"), gpu.ordinal(), gpu.free_memory()?);
    let (name, bus_id, room) = (gpu.name()?, gpu.identity()?.0, bytes(free as u64));
    let line =
        format_args!("GPU {ordinal}: {name} at {bus_id}, {target}, {multiprocessors} multiprocessors, {room} free");
    let remedy = "end what else uses it, which nvidia-smi or amd-smi lists";
    let mut findings = vec![if free < LITTLE_MEMORY { check.warning(line, remedy) } else { check.ok(line) }];
    findings.extend(amd::describe(gpu, abilities));
    if !abilities.can_be_shared {
        findings.push(
            check.note(format_args!("GPU {ordinal} is in exclusive mode, so only one process can have ranks on it")),
        );
    }
    if settings.zero_ctas && !abilities.waits_for_words {
        let message = format_args!("GPU {ordinal} lacks the 64-bit stream memory operations of the zero CTA policy");
        findings.push(check.problem(message, "unset NCCL_CTA_POLICY"));
    }
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Verdict;
    use crate::system::tests::made_up;

    #[test]
    fn a_gpu_that_the_driver_does_not_show_is_explained() {
        let files = [
            ("sys/bus/pci/devices/0000:03:00.0/class", "0x030200"),
            ("sys/bus/pci/devices/0000:03:00.0/vendor", pci::NVIDIA),
            ("proc/driver/nvidia/version", ""),
        ];
        let explain = |files: &[_], count, chosen| {
            let (system, _folder) = made_up(files);
            unseen(&system, count, None, chosen).pop().map(|it| (it.verdict, it.remedy.unwrap_or(it.message)))
        };
        assert_eq!(explain(&files, 1, None), None);
        for (files, chosen, verdict, words) in [
            (&files[..0], None, Verdict::Note, "there is no GPU"),
            (&files[..2], None, Verdict::Warning, "install NVIDIA's driver"),
            (&files[..], None, Verdict::Warning, "--gpus all"),
            (&files[..], Some(""), Verdict::Note, "CUDA_VISIBLE_DEVICES is \"\""),
        ] {
            let found = explain(files, 0, chosen).unwrap();
            assert!(found.0 == verdict && found.1.contains(words), "{found:?}");
        }
    }

    #[test]
    fn a_compiler_may_be_newer_than_the_driver_only_within_a_major_release() {
        assert_eq!(judge_compiler("NVRTC 12.9", 12, 12, "").verdict, Verdict::Ok);
        assert_eq!(judge_compiler("NVRTC 13.0", 13, 12, "").verdict, Verdict::Warning);
    }
}
