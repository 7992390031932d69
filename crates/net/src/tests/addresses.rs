//! Which addresses a host tells the others.

use std::net::IpAddr;

use super::{new_id, settings};
use crate::Contact;
use crate::id::Venue;
use crate::interfaces::{Interface, choose};

const HOST: &str = "lo=127.0.0.1 lo=::1 docker0=172.17.0.1 eth0=10.0.0.1 eth0=fd00::1 eth0=fe80::1 eth01=10.0.1.1 \
                    ib0=10.1.0.1";

fn chosen(host: &str, variables: &[(&str, &str)]) -> Result<String, String> {
    let interface = |text: &str| {
        let (name, address) = text.split_once('=').unwrap();
        Interface { name: name.into(), address: address.parse().unwrap(), prefix: 24, scope: 0, has_carrier: true }
    };
    let all: Vec<_> = host.split_whitespace().map(interface).collect();
    let chosen = choose(&all, &settings(variables).socket).map_err(|error| error.to_string())?;
    Ok(chosen.iter().map(|interface| interface.address.to_string()).collect::<Vec<_>>().join(" "))
}

#[test]
fn the_settings_choose_and_order_them() {
    for (variable, expected) in [
        (("NCCL_DEBUG", ""), "10.1.0.1 10.0.0.1 10.0.1.1 fd00::1 172.17.0.1"),
        (("NCCL_COMM_ID", "10.0.1.9:1"), "10.1.0.1 10.0.1.1 10.0.0.1 fd00::1 172.17.0.1"),
        (("NCCL_SOCKET_FAMILY", "af_inet6"), "fd00::1"),
        (("NCCL_SOCKET_IFNAME", "eth"), "10.0.0.1 10.0.1.1 fd00::1"),
        (("NCCL_SOCKET_IFNAME", "=eth0"), "10.0.0.1 fd00::1"),
        (("NCCL_SOCKET_IFNAME", "docker, ib,"), "172.17.0.1 10.1.0.1"),
        (("NCCL_SOCKET_IFNAME", "^eth,docker"), "10.1.0.1"),
        (("NCCL_SOCKET_IFNAME", "^eth,^docker"), "10.1.0.1"),
        (("NCCL_SOCKET_IFNAME", "^=eth0,ib"), "10.1.0.1 10.0.1.1 172.17.0.1"),
        (("NCCL_SOCKET_IFNAME", "lo"), "127.0.0.1 ::1"),
    ] {
        assert_eq!(chosen(HOST, &[variable]).as_deref(), Ok(expected), "{variable:?}");
    }
    let refusal = chosen(HOST, &[("NCCL_SOCKET_IFNAME", "=eth")]).unwrap_err();
    assert!(refusal.starts_with("NCCL_SOCKET_IFNAME==eth matches no") && refusal.contains("eth01 (10.0.1.1)"));
}

#[test]
fn link_local_ones_are_a_last_resort() {
    assert_eq!(chosen("lo=::1 docker0=172.17.0.1 eth0=fe80::1", &[]).unwrap(), "fe80::1 172.17.0.1");
    assert_eq!(chosen("lo=::1", &[]).unwrap(), "");
}

#[test]
fn of_too_many_each_kind_is_kept_and_they_fit_an_id() {
    let rails: String = (0..16).map(|rail| format!("ib{rail}=10.1.{rail}.1 ")).collect();
    let text = chosen(&format!("{rails} eth0=10.0.0.1 eth0=fd00::1 eth1=fd00:1::1"), &[]).unwrap();
    assert!(["10.1.0.1", "10.0.0.1", "fd00::1"].iter().all(|address| text.contains(address)), "{text}");
    let addresses: Vec<IpAddr> = text.split(' ').map(|address| address.parse().unwrap()).collect();
    let venue = Venue::Maker(Contact { port: u16::MAX, addresses, ..Contact::near([0xff; 8]) });
    assert_eq!(new_id().at(&venue).venue(), venue);
}

#[test]
fn malformed_settings_are_refused_by_name() {
    let cases: [(&str, &[&str]); 3] = [
        ("NCCL_SOCKET_IFNAME", &["^", "=", ",", "eth0 eth1", "eth0,^lo", "=^eth0"]),
        ("NCCL_SOCKET_FAMILY", &["inet", "4"]),
        ("NCCL_COMM_ID", &["node1", ":80", "a:0", "a:65536", "::1:80", "[::1]", "[a]:80", "tcp://a:80", "[::1%]:80"]),
    ];
    for (name, value) in cases.into_iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value))) {
        let error = oxccl_core::Settings::parse(|asked| (asked == name).then(|| value.to_string())).unwrap_err();
        assert!(error.message().starts_with(&format!("{name}={value} is not valid")), "{error}");
    }
    for address in ["node-1.example.org:80", "10.0.0.1:80", "[fe80::1%eth0]:80"] {
        assert_eq!(settings(&[("NCCL_COMM_ID", address)]).socket.comm_id.unwrap().to_string(), address);
    }
    assert!(!format!("{:?}", settings(&[("OXCCL_SECRET", "swordfish")])).contains("swordfish"));
}
