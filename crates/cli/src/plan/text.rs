//! The report as text.

use std::fmt::{self, Display, Formatter};

use super::host::Host;
use super::report::Report;
use crate::units::{bytes, time};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let links = self.links.iter().map(|it| format!("{} {} GB/s, {} us", it.name, it.bandwidth_gbps, it.latency_us));
        writeln!(f, "Call       {}; {} order", self.call(), self.order)?;
        writeln!(f, "Cluster    {}", self.cluster())?;
        writeln!(f, "Links      {}", Vec::from_iter(links).join("; "))?;
        if let Some(host) = &self.topology {
            write!(f, "{host}")?;
        }
        writeln!(f)?;
        writeln!(f, "Choice     {}; {}", self.algorithm, self.protocol)?;
        writeln!(f, "Pipeline   {}", self.pipeline())?;
        writeln!(f, "Peers      {}", self.sample.summary())?;
        write!(f, "Predicted  {}", time(self.predicted_us))?;
        if self.bound_us > 0.0 {
            write!(
                f,
                ", {:.2} times the bandwidth bound of {}",
                self.predicted_us / self.bound_us,
                time(self.bound_us)
            )?;
        }
        writeln!(f)?;
        if let Some(verified) = &self.verified {
            let (steps, peers) = (verified.steps, verified.most_remote_peers);
            writeln!(f, "Verified   {steps} steps of all ranks; on a lane, none has more than {peers} remote peers")?;
        }
        self.remarks.iter().try_for_each(|remark| writeln!(f, "Note       {remark}"))?;

        if !self.phases.is_empty() {
            writeln!(
                f,
                "\n{:<37}{:>7}{:>14}{:>17}{:>16}",
                "Phase", "hops", "bytes a rank", "predicted round", "predicted busy"
            )?;
        }
        for phase in &self.phases {
            let (round, busy) = (time(phase.predicted_round_us), time(phase.predicted_busy_us));
            writeln!(
                f,
                "{:<15}{:<22}{:>7}{:>14}{round:>17}{busy:>16}",
                phase.place(),
                phase.name,
                phase.hops,
                bytes(phase.bytes)
            )?;
        }

        writeln!(f, "\n{:<29}{:<10}{:>10}", "Alternative", "protocol", "predicted")?;
        for it in &self.alternatives {
            match (&it.protocol, it.predicted_us) {
                (Some(protocol), Some(us)) => writeln!(f, "{:<29}{protocol:<10}{:>10}", it.algorithm, time(us))?,
                _ => writeln!(f, "{:<29}{}", it.algorithm, it.excluded.as_deref().unwrap_or_default())?,
            }
        }
        writeln!(f, "\nTimes come from the cost model. Nothing was run.")
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.gpus.is_empty() {
            return writeln!(f, "Topology   {}: no GPU, so the defaults stand", self.source);
        }
        writeln!(f, "Topology   {}", self.source)?;
        writeln!(f, "\n{:<6}{:<14}{:>10}{:>14}  nearest NIC", "Rank", "GPU", "host GB/s", "network GB/s")?;
        for (rank, gpu) in self.gpus.iter().enumerate() {
            let [host, network] =
                [gpu.host_gbps, gpu.network_gbps].map(|it| it.map_or("unknown".into(), |it| format!("{it:.1}")));
            let nics = gpu.nearness.as_ref().map_or("none".into(), |near| format!("{} ({near})", gpu.nics.join(", ")));
            writeln!(f, "{rank:<6}{:<14}{host:>10}{network:>14}  {nics}", gpu.bus_id)?;
        }
        Ok(())
    }
}
