//! What sysfs says of the RDMA ports and the network interfaces.

use std::path::Path;

use super::finding::{Check, Finding};
use crate::system::System;

const CHECK: Check = Check("network.port");
/// These stay at zero on a sound cable.
const ERROR_COUNTERS: [&str; 4] =
    ["symbol_error", "link_error_recovery", "port_rcv_errors", "local_link_integrity_errors"];

/// Such as "eth0 (10.0.0.2, 25 Gb/s, MTU 1500)".
pub fn interface(system: &System, name: &str, address: impl ToString) -> String {
    let number = |file| system.number::<i64>(format!("sys/class/net/{name}/{file}")).filter(|&it| it > 0);
    let speed = number("speed").map(|megabits| format!("{} Gb/s", megabits as f64 / 1e3));
    let facts = [Some(address.to_string()), speed, number("mtu").map(|mtu| format!("MTU {mtu}"))];
    format!("{name} ({})", Vec::from_iter(facts.into_iter().flatten()).join(", "))
}

/// `is_wanted` says which ports the settings allow.
pub fn examine(system: &System, is_wanted: impl Fn(&str, u8) -> bool) -> Vec<Finding> {
    let (mut findings, mut rates) = (Vec::new(), Vec::new());
    for (device, folder) in system.entries("sys/class/infiniband") {
        for (number, port) in system.entries(folder.join("ports")) {
            let name = format!("{device}:{number}");
            if !number.parse().is_ok_and(|number| is_wanted(&device, number)) {
                findings.push(CHECK.note(format_args!("NCCL_IB_HCA leaves out {name}")));
                continue;
            }
            let (finding, rate) = examine_port(system, &name, &port);
            findings.push(finding);
            rates.extend(rate.map(|rate| (rate, name)));
        }
    }
    let best = rates.iter().map(|(rate, _)| *rate).fold(0.0, f64::max);
    for (rate, name) in rates.iter().filter(|(rate, _)| *rate < best) {
        findings.push(CHECK.warning(
            format_args!("{name} has {rate} Gb/s and others {best}, so a rank that takes it holds all up"),
            "check its cable, or leave it out with NCCL_IB_HCA",
        ));
    }
    if !rates.is_empty() && system.entries("dev/infiniband").iter().all(|(name, _)| !name.starts_with("uverbs")) {
        let remedy = "modprobe ib_uverbs; in a container, docker run --device /dev/infiniband";
        findings.push(Check("network.devices").warning("/dev/infiniband has no uverbs device", remedy));
    }
    findings
}

/// Also its gigabits a second, if it is active.
fn examine_port(system: &System, name: &str, port: &Path) -> (Finding, Option<f64>) {
    // States read like "4: ACTIVE".
    let read = |file| system.text(port.join(file)).map(|text| text.rsplit(": ").next().unwrap_or_default().to_owned());
    let [state, wire, layer, rate] =
        ["state", "phys_state", "link_layer", "rate"].map(|it| read(it).unwrap_or("unknown".into()));
    if state != "ACTIVE" {
        let remedy = match (&*state, &*wire) {
            ("INIT" | "ARMED", _) => "start a subnet manager, such as opensm",
            (_, "Disabled") => "bring the port up, or leave it out with NCCL_IB_HCA if it is not in use",
            _ => "check its cable and the switch, or leave it out with NCCL_IB_HCA if it is not in use",
        };
        return (CHECK.warning(format_args!("{name} is {state}, and its link {wire}"), remedy), None);
    }
    let count =
        |counter| Some((counter, system.number::<u64>(port.join("counters").join(counter)).filter(|&it| it > 0)?));
    let errors = Vec::from_iter(
        ERROR_COUNTERS.into_iter().filter_map(count).map(|(counter, count)| format!("{counter} {count}")),
    );
    let line = format_args!("{name} is active: {layer}, {rate}");
    let finding = if errors.is_empty() {
        CHECK.ok(line)
    } else {
        CHECK.warning(
            format_args!("{line}, but has counted {}", errors.join(", ")),
            "if these go on rising, replace its cable",
        )
    };
    (finding, Some(rate.split(' ').next().and_then(|number| number.parse().ok()).unwrap_or(f64::NAN)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::tests::made_up;

    /// Two sound ports, with `changes` to the second.
    fn remedies(changes: &[(&str, &str)], is_wanted: impl Fn(&str, u8) -> bool, node: &str) -> Vec<String> {
        let sound = [
            ("state", "4: ACTIVE"),
            ("phys_state", "5: LinkUp"),
            ("link_layer", "InfiniBand"),
            ("rate", "400 Gb/sec (4X NDR)"),
            ("counters/symbol_error", "0"),
        ];
        let files = sound.iter().map(|it| (0, it)).chain(sound.iter().chain(changes).map(|it| (1, it)));
        let files = Vec::from_iter(
            files.map(|(nth, (file, text))| (format!("sys/class/infiniband/mlx5_{nth}/ports/1/{file}"), *text)),
        );
        let (system, _folder) =
            made_up(&Vec::from_iter(files.iter().map(|(path, text)| (&**path, *text)).chain([(node, "")])));
        examine(&system, is_wanted)
            .into_iter()
            .filter_map(|it| Some(format!("{}; {}", it.message, it.remedy?)))
            .collect()
    }

    #[test]
    fn each_fault_of_a_port_has_its_remedy() {
        let node = "dev/infiniband/uverbs0";
        assert_eq!(remedies(&[], |_, _| true, node), [""; 0]);
        for (changes, words) in [
            (
                &[("state", "1: DOWN"), ("phys_state", "2: Polling")][..],
                "mlx5_1:1 is DOWN, and its link Polling; check",
            ),
            (&[("state", "2: INIT")], "start a subnet manager"),
            (&[("rate", "100 Gb/sec (1X NDR)")], "mlx5_1:1 has 100 Gb/s and others 400"),
            (&[("counters/symbol_error", "17")], "has counted symbol_error 17"),
        ] {
            let found = remedies(changes, |_, _| true, node);
            assert!(matches!(&found[..], [only] if only.contains(words)), "{found:?}");
            assert_eq!(remedies(changes, |device, _| device == "mlx5_0", node), [""; 0]);
        }
        assert!(matches!(&remedies(&[], |_, _| true, "dev/null")[..], [only] if only.contains("--device")));
    }
}
