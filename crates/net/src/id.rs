//! The value that a communicator's ranks hold in common.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::{fmt, fs};

use oxccl_core::{Error, Result, ensure, error, refused};
use rustix::rand::{GetRandomFlags, getrandom};

const MAGIC: &[u8] = b"oxccl-id";
/// Covers all that crosses between ranks: the id, set-up messages and shared layouts.
const WIRE_VERSION: u8 = 1;

const VERSION: usize = 8;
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
        bytes[VERSION] = WIRE_VERSION;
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
        ensure!(
            bytes.starts_with(MAGIC),
            InvalidArgument,
            "the unique id (commId) was not made by oxccl: it is unset or damaged, or another library made it"
        );
        ensure!(id == Self::sealed(id.0), InvalidArgument, "the unique id (commId) is damaged: its checksum is wrong");
        ensure!(
            bytes[VERSION] == WIRE_VERSION,
            InvalidArgument,
            "the unique id (commId) is for wire version {}, but this oxccl speaks {WIRE_VERSION}",
            bytes[VERSION]
        );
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
    pub(crate) fn key(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(&format!("oxccl {purpose}"), &self.0[SECRET])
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
        assert!(UniqueId::from_bytes(&UniqueId::sealed(bytes).0).unwrap_err().message().contains("wire version 2"));
    }
}
