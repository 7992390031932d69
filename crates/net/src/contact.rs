//! Where a process listens, and how to tell who is near it.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Serialize};

/// Where a [`Port`](crate::Port) listens. Serialized, it takes 19 to 77 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Contact {
    pub(crate) place: Place,
    /// Names its Unix socket, and goes into its proofs.
    pub(crate) name: [u8; 8],
    /// 0 if it has only the Unix socket.
    pub(crate) port: u16,
    /// Whether it listens on every address, and so on loopback too.
    pub(crate) is_everywhere: bool,
    /// The best first.
    pub(crate) addresses: Vec<IpAddr>,
}

impl Contact {
    /// Whether this thread can reach its Unix socket: both are in one network namespace of one machine.
    pub fn is_near(&self) -> bool {
        self.place == Place::here()
    }

    /// Whether the two can reach each other's Unix sockets.
    pub fn is_near_to(&self, other: &Self) -> bool {
        self.place == other.place
    }

    /// Equal for two contacts exactly when they are near each other.
    pub fn neighbourhood(&self) -> u64 {
        u64::from_le_bytes(self.place.0)
    }

    /// Of a listener that has only a Unix socket.
    pub(crate) fn near(name: [u8; 8]) -> Self {
        Self { place: Place::here(), name, port: 0, is_everywhere: false, addresses: Vec::new() }
    }

    pub(crate) fn unix_address(&self) -> SocketAddrUnix {
        let name = format!("oxccl-{:016x}", u64::from_le_bytes(self.name));
        SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short enough")
    }
}

/// One network namespace of one machine. Those in it see the same abstract sockets and the same addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place(pub [u8; 8]);

impl Place {
    pub fn here() -> Self {
        let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino());
        Self(digest(&[&machine_identity()[..], &namespace.to_le_bytes()].concat()))
    }
}

/// Equal in all namespaces of one machine, until it boots again.
pub fn machine_identity() -> [u8; 16] {
    static IDENTITY: LazyLock<[u8; 16]> = LazyLock::new(|| {
        let boot_id = fs::read("/proc/sys/kernel/random/boot_id");
        digest(&boot_id.unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec()))
    });
    *IDENTITY
}

pub fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes")
}
