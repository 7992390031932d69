//! A wire within one process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use oxccl_core::{Result, error};
use oxccl_transport::{Channel, Transport, Wire};

use crate::Pair;

/// One end of [`wires`]. Once it is dropped, the other end's swaps fail.
pub struct MemoryWire {
    to_peer: Sender<Vec<u8>>,
    from_peer: Receiver<Vec<u8>>,
}

/// Both ends of a wire.
pub fn wires() -> [MemoryWire; 2] {
    let ((to_second, from_first), (to_first, from_second)) = (channel(), channel());
    [MemoryWire { to_peer: to_second, from_peer: from_second }, MemoryWire { to_peer: to_first, from_peer: from_first }]
}

impl Wire for MemoryWire {
    fn swap(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        assert!(bytes.len() <= 64 << 10, "a swap of {} bytes is too long", bytes.len());
        // A peer that has gone shows in the answer.
        let _ = self.to_peer.send(bytes.to_vec());
        self.from_peer.recv_timeout(Duration::from_secs(60)).map_err(|_| error!(Remote, "the peer has left the wire"))
    }
}

/// Connects two transports, each on a thread of its own.
pub fn try_connect(first: &dyn Transport, second: &dyn Transport) -> [Result<Box<dyn Channel>>; 2] {
    let [mut first_wire, mut second_wire] = wires();
    thread::scope(|scope| {
        [scope.spawn(move || first.connect(&mut first_wire)), scope.spawn(move || second.connect(&mut second_wire))]
            .map(|thread| thread.join().unwrap())
    })
}

/// [`try_connect`], which must succeed.
pub fn connect(first: &dyn Transport, second: &dyn Transport) -> Pair {
    match try_connect(first, second) {
        [Ok(first), Ok(second)] => [first, second],
        results => panic!("cannot connect: {:?}", results.map(Result::err)),
    }
}
