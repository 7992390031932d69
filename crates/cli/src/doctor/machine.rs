//! The kernel, the processor, the clock and the PCI bus.

use anyhow::Result;
use oxccl_core::Settings;
use oxccl_reduce::Reducer;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::system::uname;

use super::finding::{Check, Finding};
use super::pci;
use super::probe::{doing, found};
use crate::system::System;

pub fn examine() -> Result<()> {
    doing("reading /proc and /sys");
    let (system, names) = (System::here(), uname());
    let [host, release, processor] =
        [names.nodename(), names.release(), names.machine()].map(|it| it.to_string_lossy());
    let version = env!("CARGO_PKG_VERSION");
    found(Check("machine.system").ok(format_args!("oxccl {version} on {host}: Linux {release}, {processor}")));
    found(instructions(&Settings::from_env()?)?);
    found(shared_memory());
    kernel(&system).into_iter().chain(pci::examine(&system)).for_each(found);
    Ok(())
}

fn instructions(settings: &Settings) -> Result<Finding> {
    let [used, best] =
        [settings.simd, None].map(|simd| Reducer::new(simd).map(|it| format!("{:?}", it.simd()).to_lowercase()));
    let (check, used, best) = (Check("machine.simd"), used?, best?);
    Ok(if used == best {
        check.ok(format_args!("host reductions use {used}"))
    } else {
        check.warning(format_args!("host reductions use {used}, although the processor has {best}"), "unset OXCCL_SIMD")
    })
}

fn shared_memory() -> Finding {
    let check = Check("machine.memfd");
    let file = memfd_create("oxccl-doctor", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    match file.and_then(|file| fcntl_add_seals(file, SealFlags::SHRINK)) {
        Ok(()) => check.ok("shared memory is a sealed memfd, so the size of /dev/shm does not matter"),
        Err(cause) => check.problem(
            format_args!("cannot make a sealed memfd: {cause}"),
            "allow memfd_create in the sandbox's seccomp profile",
        ),
    }
}

fn kernel(system: &System) -> Vec<Finding> {
    let mut findings = Vec::new();
    let clock = system.text("sys/devices/system/clocksource/clocksource0/current_clocksource");
    if let Some(clock) = clock.filter(|clock| ["hpet", "acpi_pm", "jiffies"].contains(&&**clock)) {
        findings.push(Check("machine.clock").warning(
            format_args!("the clock source is {clock}, which is slow to read, and every wait reads the clock"),
            "look in dmesg for why the kernel gave up the tsc",
        ));
    }
    if system.text("proc/self/status").is_none() {
        let message = "/proc is not mounted, so oxccl status cannot see a job";
        findings.push(Check("machine.proc").warning(message, "mount -t proc proc /proc"));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::tests::made_up;

    #[test]
    fn a_slow_clock_and_a_missing_proc_are_found() {
        let checks = |files: &[_]| {
            let (system, _folder) = made_up(files);
            Vec::from_iter(kernel(&system).into_iter().map(|finding| finding.check))
        };
        let clock = "sys/devices/system/clocksource/clocksource0/current_clocksource";
        assert_eq!(checks(&[(clock, "tsc"), ("proc/self/status", "")]), [""; 0]);
        assert_eq!(checks(&[(clock, "hpet")]), ["machine.clock", "machine.proc"]);
    }
}
