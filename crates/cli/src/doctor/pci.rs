//! What on the PCI bus slows GPUs and NICs down, or keeps them from each other.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::finding::{Check, Finding};
use crate::system::System;

pub const NVIDIA: &str = "0x10de";
pub const AMD: &str = "0x1002";

/// The bus id and the folder of each of a vendor's GPUs. AMD's Instincts are of the class of accelerators.
pub fn gpus(system: &System, vendor: &str) -> Vec<(String, PathBuf)> {
    let mut devices = of_class(system, &["0x03", "0x12"]);
    devices.retain(|(_, folder)| system.text(folder.join("vendor")).is_some_and(|it| it == vendor));
    devices
}

fn of_class(system: &System, classes: &[&str]) -> Vec<(String, PathBuf)> {
    let mut devices = system.entries("sys/bus/pci/devices");
    let is_wanted = |class: String| classes.iter().any(|wanted| class.starts_with(wanted));
    devices.retain(|(_, folder)| system.text(folder.join("class")).is_some_and(is_wanted));
    devices
}

pub fn examine(system: &System) -> Vec<Finding> {
    let (gpus, mut nics) = ([NVIDIA, AMD].map(|vendor| gpus(system, vendor)).concat(), of_class(system, &["0x02"]));
    nics.retain(|(_, folder)| folder.join("infiniband").exists());
    let devices = || gpus.iter().map(|it| ("GPU", it)).chain(nics.iter().map(|it| ("NIC", it)));
    let mut findings =
        Vec::from_iter(devices().filter_map(|(kind, (id, folder))| lost_lanes(system, kind, id, folder)));
    // The rest matters only to a GPU that has a peer.
    if gpus.is_empty() || devices().count() == 1 {
        return findings;
    }
    let is_translated =
        |folder: &Path| system.text(folder.join("iommu_group/type")).is_some_and(|it| it.starts_with("DMA"));
    if let Some((id, _)) = gpus.iter().find(|(_, folder)| is_translated(folder)) {
        findings.push(Check("machine.iommu").warning(
            format_args!("the IOMMU translates the addresses of GPU {id}, which can slow or break transfers over PCIe"),
            "on bare metal, boot with iommu=pt",
        ));
    }
    // A root port has no way round the processor in any case.
    let is_in_a_switch = |bridge: &&Path| bridge.parent().is_some_and(|above| above.join("config").exists());
    let bridges = devices().flat_map(|(_, (_, folder))| folder.ancestors().skip(1)).filter(is_in_a_switch);
    let redirecting = bridges.filter(|bridge| fs::read(bridge.join("config")).is_ok_and(|config| redirects(&config)));
    let names = BTreeSet::from_iter(redirecting.filter_map(|bridge| bridge.file_name()?.to_str()));
    if !names.is_empty() {
        findings.push(Check("machine.acs").warning(
            format_args!(
                "ACS sends transfers between devices round by the processor, at {}",
                Vec::from_iter(names).join(", ")
            ),
            "on bare metal, turn ACS off in the firmware, or with setpci -s BRIDGE ECAP_ACS+0x6.w=0",
        ));
    }
    findings
}

/// Speed is no guide, since an idle GPU lowers it.
fn lost_lanes(system: &System, kind: &str, id: &str, folder: &Path) -> Option<Finding> {
    let lanes = |folder: &Path, file| system.number::<u32>(folder.join(file)).filter(|lanes| (1..=32).contains(lanes));
    let (now, most) = (lanes(folder, "current_link_width")?, lanes(folder, "max_link_width")?);
    let remedy = match folder.parent().and_then(|port| lanes(port, "max_link_width")) {
        Some(of_slot) if of_slot <= now => "move it to a wider slot",
        _ => "seat the card and its riser again",
    };
    (now < most)
        .then(|| Check("machine.pcie").warning(format_args!("{kind} {id} uses {now} of its {most} PCIe lanes"), remedy))
}

/// Whether a bridge's configuration has ACS redirect requests or completions. Only root is shown that much of it.
fn redirects(config: &[u8]) -> bool {
    const FIRST_EXTENDED: usize = 0x100;
    const ACS: u16 = 0x0d;
    const CONTROL: usize = 6;
    const REDIRECTS: u16 = 0x0c;
    let half = |at: usize| config.get(at..).and_then(<[u8]>::first_chunk).map(|&bytes| u16::from_le_bytes(bytes));
    let next = |&at: &usize| Some(usize::from(half(at + 2)? >> 4)).filter(|&next| next >= FIRST_EXTENDED);
    // A broken list can go round in a circle.
    let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED), next).take(config.len() / 4);
    capabilities.any(|at| half(at) == Some(ACS) && half(at + CONTROL).is_some_and(|control| control & REDIRECTS != 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::faults;
    use crate::system::tests::made_up;

    const SWITCH: &str = "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0";

    /// Two GPUs of 16 lanes under one switch, with `changes` to the first and its port.
    fn faults_of(changes: &[(&str, &str)], port_config: &[u8]) -> Vec<String> {
        let mut files = vec![(format!("{SWITCH}/config"), String::new())];
        for (port, id) in [("0000:02:00.0", "0000:03:00.0"), ("0000:02:01.0", "0000:04:00.0")] {
            let folder = format!("{SWITCH}/{port}/{id}");
            files.push((format!("sys/bus/pci/devices/{id}"), format!("->{folder}")));
            let healthy =
                [("class", "0x030200"), ("vendor", NVIDIA), ("current_link_width", "16"), ("max_link_width", "16")];
            let changes = changes.iter().filter(|_| id == "0000:03:00.0");
            files.extend(
                healthy.iter().chain(changes).map(|(file, text)| (format!("{folder}/{file}"), text.to_string())),
            );
        }
        let (system, _folder) = made_up(&Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text))));
        fs::write(system.path(format!("{SWITCH}/0000:02:00.0/config")), port_config).unwrap();
        faults(examine(&system))
    }

    #[test]
    fn lost_lanes_and_a_translating_iommu_are_found() {
        assert_eq!(faults_of(&[("iommu_group/type", "identity")], &[0; 64]), [""; 0]);
        let faults = faults_of(&[("current_link_width", "4"), ("iommu_group/type", "DMA-FQ")], &[0; 64]);
        assert_eq!(faults[0], "Warning machine.pcie: GPU 0000:03:00.0 uses 4 of its 16 PCIe lanes");
        assert!(faults.len() == 2 && faults[1].starts_with("Warning machine.iommu"), "{faults:?}");
    }

    #[test]
    fn acs_is_found_along_the_list_of_capabilities() {
        let mut config = [0; 4096];
        // Error reporting, and then ACS, whose successor is the first again.
        config[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
        config[0x148..0x14c].copy_from_slice(&0x1001_000d_u32.to_le_bytes());
        config[0x14e] = 0x01;
        assert_eq!(faults_of(&[], &config), [""; 0]);
        config[0x14e] = 0x1d;
        assert!(matches!(&faults_of(&[], &config)[..], [only] if only.ends_with("at 0000:02:00.0")));
    }
}
