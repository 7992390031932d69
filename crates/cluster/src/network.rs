//! Which network a rank has besides TCP.

use std::sync::{Arc, Once};

use oxccl_core::{ErrorKind, Result, Settings, error, log};
use oxccl_plugin::OnGpu;
use oxccl_topo::Site;
use oxccl_transport::Transport;

use crate::Directory;

pub struct Network {
    /// The kind, on which ranks must agree.
    pub name: String,
    pub transport: Arc<dyn Transport>,
}

/// A plugin, else verbs, or the one that `NCCL_NET` names. Without one, the reasons.
pub fn open(
    settings: &Settings,
    site: &Site,
    communicator: u64,
    on_gpu: Option<OnGpu>,
) -> Result<Result<Network, String>> {
    let wanted = settings.net.as_deref();
    let is_wanted = |name: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    if wanted.is_some() && is_wanted("Socket") {
        return Ok(Err("NCCL_NET=Socket".into()));
    }
    let mut reasons = Vec::new();
    match oxccl_plugin::open(settings, &site.nic_paths, communicator, on_gpu) {
        Ok((name, transport)) if is_wanted(&name) => return Ok(Ok(Network { name, transport })),
        Ok((name, _)) => reasons.push(format!("the plugin's network is {name}")),
        Err(error) if error.kind() == ErrorKind::Unsupported => reasons.push(error.to_string()),
        Err(error) => return Err(error),
    }
    if is_wanted("IB") || is_wanted("IB-CAST") {
        match oxccl_rdma::open(settings, &site.nic_names) {
            Ok(transport) => return Ok(Ok(Network { name: "IB".into(), transport })),
            Err(error) if error.kind() == ErrorKind::InvalidUsage => return Err(error),
            Err(error) => reasons.push(error.to_string()),
        }
    }
    let reasons = reasons.join("; ");
    let Some(wanted) = wanted else { return Ok(Err(reasons)) };
    Err(error!(InvalidUsage, "NCCL_NET={wanted} cannot be used: {reasons}. oxccl itself has Socket, IB and IB-CAST"))
}

/// The transport between hosts, if it is not TCP.
pub fn agree(
    own: Result<Network, String>,
    (rank, directory): (usize, &Directory),
    settings: &Settings,
    site: &Site,
) -> Result<Option<Arc<dyn Transport>>> {
    if directory.topology().hosts() == 1 {
        return Ok(None);
    }
    let (reason, fast_nic) = match own {
        Ok(Network { transport, .. }) if directory.has_network() => {
            log!(Init, "rank {rank} reaches other hosts over {}", transport.describe());
            return Ok(Some(transport));
        }
        Ok(Network { name, transport }) => {
            let other = directory
                .cards()
                .iter()
                .position(|card| card.network.as_ref().is_none_or(|it| !it.eq_ignore_ascii_case(&name)));
            let reason = format!("rank {} does not have {name}", other.expect("the ranks differ"));
            if let Some(wanted) = &settings.net {
                return Err(error!(InvalidUsage, "NCCL_NET={wanted} on rank {rank} cannot be used: {reason}"));
            }
            (reason, Some(transport.describe()))
        }
        Err(reason) => (reason, site.fast_nic.clone()),
    };
    log!(Init, "rank {rank} reaches other hosts over TCP: {reason}");
    if let Some(nic) = fast_nic.filter(|_| settings.net.is_none() && !settings.rdma.is_disabled) {
        static WARNING: Once = Once::new();
        let advice = "Set NCCL_NET=Socket if that is meant";
        WARNING
            .call_once(|| log::warn(format_args!("rank {rank} uses TCP, although it has {nic}: {reason}. {advice}")));
    }
    Ok(None)
}
