//! The value that a communicator's ranks hold in common.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::{fmt, fs};

use oxccl_core::{Error, Result, ensure, error, refused};
use rustix::net::AddressFamily;
use rustix::rand::{GetRandomFlags, getrandom};

const MAGIC: &[u8] = b"oxccl-id";
/// Covers the id's layout and what is derived from it. All else has its version in the greeting, where every rank
/// hears of a difference: a rank that cannot read the id can tell nobody.
const ID_VERSION: u8 = 1;

const VERSION: usize = 8;
/// With the version, this is where NCCL looks for an address family. It must find none, or it would try to connect.
const NO_FAMILY: (usize, u8) = (9, 0xff);
const HOST: Range<usize> = 16..32;
const SECRET: Range<usize> = 32..64;
const CHECKSUM: Range<usize> = 112..128;

/// Names a communicator before it exists. One process makes it and passes it to the ranks by any means.
///
/// It holds a secret: whoever has it can join the communicator and read its data. Use each id once.
/// As text it is 256 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The size of an id, which is that of NCCL's.
    pub const BYTES: usize = 128;

    /// Makes a new id. This opens nothing, so an unused id needs no cleaning up.
    pub fn new() -> Result<Self> {
        let mut bytes = [0; Self::BYTES];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[VERSION] = ID_VERSION;
        bytes[NO_FAMILY.0] = NO_FAMILY.1;
        bytes[HOST].copy_from_slice(&this_host());
        rustix::io::retry_on_intr(|| getrandom(&mut bytes[SECRET], GetRandomFlags::empty()))
            .map_err(refused("draw random bytes"))?;
        Ok(Self::sealed(bytes))
    }

    /// The id as bytes, for [`Self::from_bytes`].
    pub fn as_bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
    }

    /// Reads an id, and refuses one that is damaged or not ours.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let id = Self(bytes.try_into().map_err(|_| {
            error!(InvalidArgument, "the unique id (commId) has {} bytes, not {}", bytes.len(), Self::BYTES)
        })?);
        if !bytes.starts_with(MAGIC) {
            return Err(foreign(&id.0));
        }
        let is_sealed = id == Self::sealed(id.0);
        // Another version may keep its checksum in another way.
        ensure!(
            bytes[VERSION] == ID_VERSION,
            InvalidArgument,
            "the unique id (commId) {}was made by another version of oxccl: its wire version is {}, not {ID_VERSION}",
            if is_sealed { "" } else { "is damaged, or " },
            bytes[VERSION]
        );
        ensure!(is_sealed, InvalidArgument, "the unique id (commId) is damaged: its checksum is wrong");
        Ok(id)
    }

    /// The `index`-th of a series of ids that every holder of this one can work out.
    #[doc(hidden)]
    pub fn derive(&self, series: &str, index: u64) -> Self {
        let (mut bytes, key) = (self.0, self.key(&format!("series {series}")));
        bytes[SECRET].copy_from_slice(blake3::keyed_hash(&key, &index.to_le_bytes()).as_bytes());
        Self::sealed(bytes)
    }

    /// A number that tells ids apart, and gives nothing of the secret away.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> u64 {
        u64::from_le_bytes(*self.0[CHECKSUM].first_chunk().expect("the checksum has 16 bytes"))
    }

    /// A value that only holders of the id know. One purpose's key tells nothing of another's.
    #[doc(hidden)]
    pub fn key(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(&format!("oxccl {purpose}"), &self.0[SECRET])
    }

    /// A new id for ranks in this network namespace alone. It opens nothing, whatever the settings.
    #[doc(hidden)]
    pub fn local() -> Result<Self> {
        Self::new()
    }

    /// The same secret, for ranks in this network namespace alone.
    #[doc(hidden)]
    pub fn localized(&self) -> Self {
        let mut bytes = self.0;
        bytes[HOST].copy_from_slice(&this_host());
        Self::sealed(bytes)
    }

    pub(crate) fn was_made_here(&self) -> bool {
        self.0[HOST] == this_host()
    }

    fn sealed(mut bytes: [u8; Self::BYTES]) -> Self {
        let checksum = blake3::hash(&bytes[..CHECKSUM.start]);
        bytes[CHECKSUM].copy_from_slice(&checksum.as_bytes()[..CHECKSUM.len()]);
        Self(bytes)
    }
}

fn foreign(bytes: &[u8; UniqueId::BYTES]) -> Error {
    match nccl_address(bytes) {
        Some(address) => error!(
            InvalidArgument,
            "the unique id (commId) was made by NVIDIA's NCCL or AMD's RCCL, at {address}, not by oxccl: \
             the two cannot talk, so every rank and whatever makes the id must load oxccl"
        ),
        None => error!(
            InvalidArgument,
            "the unique id (commId) was not made by oxccl: it is unset or damaged, or another library made it"
        ),
    }
}

/// NCCL's id is 8 random bytes, the `sockaddr` at which its maker listens, a count, and zeros.
fn nccl_address(bytes: &[u8; UniqueId::BYTES]) -> Option<SocketAddr> {
    let (family, port) = (u16::from_ne_bytes([bytes[8], bytes[9]]), u16::from_be_bytes([bytes[10], bytes[11]]));
    let host = match AddressFamily::from_raw(family) {
        AddressFamily::INET => IpAddr::from(*bytes[12..].first_chunk::<4>()?),
        AddressFamily::INET6 => IpAddr::from(*bytes[16..].first_chunk::<16>()?),
        _ => return None,
    };
    (port != 0 && bytes[64..].iter().all(|&byte| byte == 0)).then_some(SocketAddr::new(host, port))
}

/// Equal in two processes exactly when they see the same abstract sockets.
fn this_host() -> [u8; 16] {
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    identity.extend(fs::metadata("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.ino()).to_le_bytes());
    *blake3::hash(&identity).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Shows the checksum alone, so that logs do not give the secret away.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({:02x?})", &self.0[CHECKSUM][..4])
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<_>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 2 * Self::BYTES).ok_or_else(|| {
            error!(InvalidArgument, "the unique id is damaged: it is not {} hexadecimal digits", 2 * Self::BYTES)
        })?;
        Self::from_bytes(&digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_as_bytes_and_as_text() {
        let id = UniqueId::new().unwrap();
        assert_eq!(UniqueId::from_bytes(id.as_bytes()), Ok(id));
        assert_eq!(format!(" {}\r\n", id.to_string().to_uppercase()).parse(), Ok(id));
        assert!(id.to_string()[1..].parse::<UniqueId>().is_err());
        assert_ne!(id, UniqueId::new().unwrap());
        assert_ne!(id.derive("a", 0), id.derive("a", 1));
        assert_ne!(id.derive("a", 0), id.derive("b", 0));
    }

    #[test]
    fn every_flipped_bit_is_noticed() {
        let id = UniqueId::new().unwrap();
        for bit in 0..8 * UniqueId::BYTES {
            let mut bytes = id.0;
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(UniqueId::from_bytes(&bytes).unwrap_err().message().contains("damaged"));
        }
    }

    #[test]
    fn another_version_or_host_is_told_apart() {
        let mut bytes = UniqueId::new().unwrap().0;
        assert!(UniqueId(bytes).was_made_here());
        bytes[HOST.start] ^= 1;
        assert!(!UniqueId(bytes).was_made_here());
        bytes[VERSION] += 1;
        let refusal = UniqueId::from_bytes(&UniqueId::sealed(bytes).0).unwrap_err().to_string();
        assert!(refusal.contains("(commId) was made by another version of oxccl: its wire version is 2"), "{refusal}");
    }

    #[test]
    fn an_id_of_nccls_is_named_as_such() {
        let refusal = |start: &str| format!("{start:0<256}").parse::<UniqueId>().unwrap_err().to_string();
        // From NCCL 2.32.7's `ncclGetUniqueId`; the last two with `NCCL_COMM_ID` set.
        for (id, address) in [
            ("ca987a3ed59125c70200d7777f000001", "127.0.0.1:55159"),
            ("8002800280028002020013887f000001", "127.0.0.1:5000"),
            ("80028002800280020a0013880000000000000000000000000000000000000001", "[::1]:5000"),
        ] {
            assert!(refusal(id).contains(&format!("made by NVIDIA's NCCL or AMD's RCCL, at {address},")), "{id}");
        }
        assert!(refusal("").contains("unset or damaged"));
        assert!(refusal(&"02001388".repeat(32)).contains("unset or damaged"));
    }
}
