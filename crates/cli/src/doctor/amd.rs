//! What is particular to AMD's GPUs.

use oxccl::Error;
use oxccl_gpu::{Abilities, Gpu};

use super::finding::{Check, Finding};
use super::pci;
use crate::system::System;

/// By what the error says.
pub const REMEDIES: [(&str, &str); 4] = [
    ("OXCCL_HIP_LIBRARY:", "correct OXCCL_HIP_LIBRARY or unset it"),
    ("cannot use the HIP runtime", "install ROCm 6.3 or later, or set OXCCL_DEVICE=cpu"),
    ("hipModuleLoadData", "install a ROCm that knows this GPU"),
    (
        "with hipError",
        "see whether rocminfo works, and look in dmesg for amdgpu; OXCCL_DEVICE=cpu does without the GPU",
    ),
];

pub const IPC_REMEDY: &str = "set HSA_ENABLE_IPC_MODE_LEGACY=0, or 1 with AMD's own build of the amdgpu module";

const CHOOSERS: [&str; 3] = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

/// The GPUs on the bus that are not among the `count` that HIP shows.
pub fn unseen(
    system: &System,
    count: usize,
    absence: Option<Error>,
    variable: impl Fn(&str) -> Option<String>,
) -> Option<Finding> {
    let (check, on_bus) = (Check("gpus.amd"), pci::gpus(system, pci::AMD).len());
    let why = absence.map_or(String::new(), |cause| format!(": {cause}"));
    let message = format!("the PCI bus has {on_bus} of AMD's GPUs, and this process sees {count}{why}");
    let chooser = CHOOSERS.iter().find_map(|name| Some(format!("{name} is \"{}\"", variable(name)?)));
    Some(match chooser {
        _ if count >= on_bus => return None,
        Some(chooser) => check.note(format_args!("{message}; {chooser}")),
        // A job may be given some of them, and a desktop's may be for its screen alone.
        None if count > 0 || why.contains("is not found") => check.note(message),
        None if !system.path("sys/class/kfd").exists() => check.warning(message, "load the amdgpu kernel module"),
        None if !system.path("dev/kfd").exists() => {
            check.warning(message, "give the container its GPUs (docker run --device /dev/kfd --device /dev/dri)")
        }
        None => check.warning(message, "join the groups render and video, which may open /dev/kfd and /dev/dri"),
    })
}

/// Nothing for another vendor's.
pub fn describe(gpu: Gpu, abilities: Abilities) -> Option<Finding> {
    let (wave, megahertz) = (abilities.wave, abilities.clock_rate? / 1_000_000);
    let ordinal = gpu.ordinal();
    let windows = match abilities.has_windows {
        false => ". It has no virtual memory, so no windows or device API",
        true if gpu.caches_windows() => ". Its windows are cached, so the device API between GPUs needs HIP 7.0.2",
        true => "",
    };
    let line = format_args!("GPU {ordinal} has waves of {wave}, and a clock of {megahertz} MHz for timeouts{windows}");
    Some(Check("gpus.amd").note(line))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::tests::made_up;

    #[test]
    fn a_gpu_that_hip_does_not_show_is_explained() {
        let files = [
            ("sys/bus/pci/devices/0000:03:00.0/class", "0x120000"),
            ("sys/bus/pci/devices/0000:03:00.0/vendor", pci::AMD),
            ("sys/class/kfd/kfd", ""),
            ("dev/kfd", ""),
        ];
        let explain = |files: &[_], count, chosen: Option<&str>| {
            let (system, _folder) = made_up(files);
            let variable = |name: &str| chosen.filter(|_| name == "HIP_VISIBLE_DEVICES").map(str::to_owned);
            unseen(&system, count, None, variable).map(|it| it.remedy.unwrap_or(it.message))
        };
        assert_eq!([explain(&files, 1, None), explain(&[], 0, None)], [None, None]);
        for (files, chosen, words) in [
            (&files[..2], None, "kernel module"),
            (&files[..3], None, "--device /dev/kfd"),
            (&files[..], None, "render"),
            (&files[..], Some("-1"), "HIP_VISIBLE_DEVICES is \"-1\""),
        ] {
            let found = explain(files, 0, chosen).unwrap();
            assert!(found.contains(words), "{found}");
        }
    }
}
