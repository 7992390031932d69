use std::thread;

use oxccl_contract::Suite;
use oxccl_core::Settings;
use oxccl_net::{Port, Socket, dial};
use oxccl_node::{HostAllocation, SharedMemory};

use super::shared::{self, PAIR_BYTES, Scratches};
use super::tcp;

fn sockets(is_local: bool) -> [Socket; 2] {
    let settings = Settings::parse(|name| (name == "NCCL_SOCKET_IFNAME").then(|| "=lo".into())).unwrap();
    let mut port = Port::open([7; 32], &settings).unwrap();
    let contact = port.contact().clone();
    let dialler = thread::spawn(move || dial(&contact, [7; 32], &[], is_local, &settings, &|| Ok(())).unwrap());
    loop {
        if let Some((socket, _)) = port.accept().unwrap().pop() {
            return [socket, dialler.join().unwrap()];
        }
        thread::yield_now();
    }
}

#[test]
fn tcp_keeps_the_contract() {
    let channels = || {
        let (ours, theirs) = (0..3).map(|_| sockets(false)).map(|[ours, theirs]| (ours, theirs)).unzip();
        [tcp::channel(ours), tcp::channel(theirs)]
    };
    Suite::of_channels(channels).run();
}

#[test]
fn shared_memory_keeps_the_contract() {
    let channels = || {
        let (file, mut is_first) = (HostAllocation::new(PAIR_BYTES).unwrap().share().unwrap(), false);
        sockets(true).map(|doorbell| {
            is_first = !is_first;
            let [pair, peers] = [(); 2].map(|()| SharedMemory::map(&file).unwrap());
            shared::channel(pair, is_first, doorbell, Scratches { own: 0..0, peers }).unwrap()
        })
    };
    Suite::of_channels(channels).run();
}
