//! Where a process listens, and how to tell who is near it.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use oxccl_core::ForkSafe;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Deserializer, Serialize, de};

/// More than any rank lists. A dial may open a socket for each.
const MAX_ADDRESSES: usize = 16;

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
    #[serde(deserialize_with = "few_addresses")]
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

fn few_addresses<'de, D: Deserializer<'de>>(wire: D) -> Result<Vec<IpAddr>, D::Error> {
    let addresses = Vec::deserialize(wire)?;
    if addresses.len() <= MAX_ADDRESSES { Ok(addresses) } else { Err(de::Error::custom("too many addresses")) }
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
    static IDENTITY: ForkSafe<Option<[u8; 16]>> = ForkSafe::new(|| None);
    let mut known = IDENTITY.lock();
    known.unwrap_or_else(|| {
        let by_name = || digest(rustix::system::uname().nodename().to_bytes());
        match fs::read("/proc/sys/kernel/random/boot_id") {
            // Set-up is about to fail for want of descriptors, but a later one must not take this for another machine.
            Err(cause) if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) => by_name(),
            boot_id => *known.insert(boot_id.map_or_else(|_| by_name(), |boot_id| digest(&boot_id))),
        }
    })
}

/// The first bytes of their hash.
pub fn digest<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contact_with_too_many_addresses_is_refused() {
        for (count, is_taken) in [(MAX_ADDRESSES, true), (MAX_ADDRESSES + 1, false)] {
            let contact = Contact { addresses: vec![[127, 0, 0, 1].into(); count], ..Contact::near([0; 8]) };
            assert_eq!(postcard::from_bytes::<Contact>(&postcard::to_stdvec(&contact).unwrap()).is_ok(), is_taken);
        }
    }
}
