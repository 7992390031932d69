//! A machine and a site in words, for the log.

use std::fmt::{self, Display, Formatter};

use crate::Site;
use crate::machine::{Anchor, Machine, NicKind, Peer};

impl Display for Machine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (node, cores) in &self.cores {
            writeln!(f, "NUMA node {node}: {} cores", cores.len())?;
        }
        for (&id, gpu) in &self.gpus {
            write!(f, "GPU {id}: {}", self.whereabouts(Anchor::Device(id)))?;
            if gpu.parts() > 1 {
                write!(f, "; {} partitions", gpu.parts())?;
            }
            for (peer, &speed) in &gpu.links {
                match peer {
                    Peer::Switches => write!(f, "; {} to NVSwitches", gigabytes(speed))?,
                    Peer::Gpu(other) => write!(f, "; {} to {other}", gigabytes(speed))?,
                }
            }
            writeln!(f)?;
        }
        for nic in &self.nics {
            let kind = match nic.kind {
                NicKind::Rdma => "RDMA device",
                NicKind::Interface => "interface",
                NicKind::Bare => "NIC",
            };
            let speed =
                if nic.is_up { nic.megabits_per_s.map_or("speed unknown".into(), gigabits) } else { "down".into() };
            writeln!(f, "{kind} {}: {}; {speed}", nic.name, self.whereabouts(nic.anchor))?;
        }
        Ok(())
    }
}

impl Machine {
    /// Such as "node 0 > 0000:17:00.0 (63 GB/s) > 0000:19:00.0 (63 GB/s)".
    fn whereabouts(&self, anchor: Anchor) -> String {
        let place = self.place(anchor);
        let steps = place.steps.iter().map(|&(id, speed)| match speed {
            Some(speed) => format!(" > {id} ({})", gigabytes(speed)),
            None => format!(" > {id}"),
        });
        place.root.numa_node.map_or("no node".into(), |node| format!("node {node}")) + &String::from_iter(steps)
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.gpu_number {
            Some(number) => write!(f, "is on GPU {number} in PCI order")?,
            None => write!(f, "is on no known GPU")?,
        }
        if let Some(speed) = self.peer_megabytes_per_s {
            write!(f, ", with {} to the others", gigabytes(speed))?;
        }
        match (self.nic_names.first(), self.nic_paths.first()) {
            (Some(nics), _) | (None, Some(nics)) => write!(f, "; its nearest NICs are {}", nics.join(", ")),
            (None, None) => write!(f, "; there is no NIC"),
        }
    }
}

pub fn gigabits(megabits_per_s: u32) -> String {
    format!("{} Gb/s", f64::from(megabits_per_s) / 1e3)
}

fn gigabytes(megabytes_per_s: u32) -> String {
    format!("{} GB/s", f64::from(megabytes_per_s / 100) / 10.0)
}
