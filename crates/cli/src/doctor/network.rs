//! The ways to other hosts: interfaces, a plugin and RDMA, each opened as set-up opens it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use oxccl::gpu::{DeviceBuffer, Gpu, Stream};
use oxccl::{Device, ErrorKind};
use oxccl_core::Settings;
use oxccl_topo::{Seat, Site};
use oxccl_transport::Transport;

use super::finding::{Check, Finding};
use super::ports;
use super::probe::{Message, Probe, doing, found, set_for_later};
use crate::system::System;

/// A transport, with its name in `NCCL_NET`.
type Network = (String, Arc<dyn Transport>);

pub fn examine() -> Result<()> {
    let (settings, system) = (Settings::from_env()?, System::here());
    doing("listing the network interfaces");
    found(interfaces(&system, oxccl_net::announced(&settings.socket)));
    if settings.net.as_ref().is_some_and(|net| net.eq_ignore_ascii_case("Socket")) {
        found(Check("network.choice").ok("ranks reach other hosts over TCP, as NCCL_NET says"));
        return Ok(());
    }
    doing("reading the machine's topology");
    let gpu = if let Device::Gpu(gpu) = Device::current()? { Some(gpu) } else { None };
    let identity = gpu.map(|gpu| gpu.identity()).transpose()?;
    let seat = Seat { rank: 0, local_rank: 0, local_ranks: 1 };
    let site = oxccl_topo::survey(&settings, identity.as_ref().map(|(bus_id, uuid)| (&**bus_id, *uuid)), seat)?;

    let (plugin, rdma) = (plugin(&settings, &system, &site, gpu), rdma(&settings, &system, &site));
    let wants_rdma =
        settings.net.as_ref().is_none_or(|net| ["IB", "IB-CAST"].iter().any(|it| it.eq_ignore_ascii_case(net)));
    let check = Check("network.choice");
    match (plugin.or(rdma.filter(|_| wants_rdma)), &settings.net) {
        (Some((name, transport)), net) => {
            found(check.ok(format_args!("a first rank would reach other hosts over {}", transport.describe())));
            gpu.map(|gpu| gpu_direct(gpu, &*transport)).transpose()?.into_iter().for_each(found);
            // So that no trial passes over TCP in its place.
            set_for_later("NCCL_NET", net.as_ref().unwrap_or(&name));
            Message::Due(Probe::NetworkTrial).send();
        }
        (None, Some(net)) => {
            let remedy = "mend what is said above, or set NCCL_NET to Socket, IB, IB-CAST or a plugin's name";
            found(check.problem(format_args!("NCCL_NET={net} cannot be used"), remedy));
            set_for_later("NCCL_NET", "");
        }
        (None, None) => found(check.ok("ranks reach other hosts over TCP")),
    }
    Ok(())
}

fn interfaces(system: &System, announced: oxccl::Result<Vec<(String, IpAddr)>>) -> Finding {
    let check = Check("network.interfaces");
    match announced {
        Err(error) => check.problem(error, "name one of those in NCCL_SOCKET_IFNAME, or unset it"),
        Ok(all) if all.iter().all(|(_, address)| address.is_loopback()) => {
            check.note("ranks have no address but loopback, so a job must keep to this host")
        }
        Ok(all) => {
            let each = Vec::from_iter(all.iter().map(|(name, address)| ports::interface(system, name, address)));
            check.ok(format_args!("other hosts are told of {}", each.join(", ")))
        }
    }
}

fn plugin(settings: &Settings, system: &System, site: &Site, gpu: Option<Gpu>) -> Option<Network> {
    doing("loading the network plugin");
    let on_gpu = gpu.map(|gpu| Arc::new(move |job: &mut dyn FnMut()| gpu.run_in_context(job)) as _);
    let outcome = oxccl_plugin::open(settings, &site.nic_paths, std::process::id().into(), on_gpu);
    let is_named = settings.net_plugin.as_ref().is_some_and(|name| !name.eq_ignore_ascii_case("none"));
    let (check, remedy) =
        (Check("network.plugin"), "put the plugin and its libraries on LD_LIBRARY_PATH, or unset NCCL_NET_PLUGIN");
    found(match &outcome {
        Ok((_, transport)) => check.ok(format_args!("the plugin gives {}", transport.describe())),
        Err(error) if error.kind() == ErrorKind::InvalidUsage => {
            set_for_later("NCCL_NET_PLUGIN", "");
            check.problem(error, remedy)
        }
        Err(error) if is_named => {
            check.warning(format_args!("the plugin is not used: {error}"), "NCCL_DEBUG=INFO shows its own log")
        }
        Err(error) if system.path("sys/module/efa").exists() && !site.nic_names.is_empty() => check.warning(
            format_args!("EFA needs a plugin: {error}"),
            "install aws-ofi-nccl, and put it on LD_LIBRARY_PATH",
        ),
        Err(error) => check.ok(format_args!("no plugin is used: {error}")),
    });
    outcome.ok()
}

fn rdma(settings: &Settings, system: &System, site: &Site) -> Option<Network> {
    let check = Check("network.rdma");
    if settings.rdma.is_disabled || site.nic_names.is_empty() {
        found(check.ok(if settings.rdma.is_disabled {
            "NCCL_IB_DISABLE leaves RDMA out"
        } else {
            "there is no RDMA device"
        }));
        return None;
    }
    doing("opening the RDMA ports");
    let is_wanted = |device: &str, port| settings.rdma.ports.as_ref().is_none_or(|filter| filter.allows(device, port));
    ports::examine(system, is_wanted).into_iter().for_each(found);
    let outcome = oxccl_rdma::open(settings, &site.nic_names);
    found(match &outcome {
        Ok(transport) => check.ok(format_args!("verbs give {}, and can pin memory", transport.describe())),
        Err(error) => {
            let remedy = if error.message().contains("libibverbs") {
                "install rdma-core: libibverbs1 and ibverbs-providers on Debian"
            } else {
                "mend the ports and the limit on locked memory; NCCL_IB_DISABLE=1 says that TCP is meant"
            };
            check.warning(format_args!("RDMA is not used: {error}"), remedy)
        }
    });
    outcome.ok().map(|transport| ("IB".into(), transport))
}

fn gpu_direct(gpu: Gpu, transport: &dyn Transport) -> Result<Finding> {
    const BYTES: usize = 2 << 20;
    doing("registering GPU memory with the NIC");
    let buffer = DeviceBuffer::<u8>::zeroed(&Stream::new(gpu)?, BYTES)?;
    let region = gpu.region(buffer.as_ptr().addr()..buffer.as_ptr().addr() + BYTES)?;
    let check = Check("network.gpu_direct");
    // SAFETY: the registration ends with this statement, before the buffer does.
    let refusal = unsafe { transport.register(&region) }.err();
    Ok(match refusal {
        None => check.ok("the NIC takes GPU memory"),
        Some(error) => check.warning(
            format_args!("registered GPU buffers are staged through the host: {error}"),
            "use NVIDIA's open kernel modules, which have dma-buf, or modprobe nvidia-peermem",
        ),
    })
}
