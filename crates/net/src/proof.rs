//! How the two ends of a new connection show each other a key without sending it.
//!
//! 1. The dialler sends a *hello*, with a fresh nonce.
//! 2. The listener sends a *challenge*: a nonce of its own, and a keyed hash of both nonces and its name.
//! 3. The dialler checks that, and sends an *answer*: its label, and a keyed hash of the same and the label.
//! 4. The listener checks that, and sends an empty message. Until then it may drop the connection, as it does a slow
//!    stranger's, and the dialler tries again.
//!
//! These layouts never change, so that ranks of two versions get far enough to name each other.

use oxccl_core::{Result, refused};
use rustix::rand::{GetRandomFlags, getrandom};

/// The most bytes in a label.
pub const MAX_LABEL_BYTES: usize = 256;
/// The most in any of the four messages.
pub const MAX_BYTES: usize = blake3::OUT_LEN + MAX_LABEL_BYTES;

const MAGIC: &[u8; 8] = b"oxccl-hi";

type Nonce = [u8; 16];

/// What both ends must know. The name tells apart the listeners that hold one key.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub key: [u8; 32],
    pub name: [u8; 8],
}

/// The dialler's side, from its hello on.
pub struct Hello(Nonce);

impl Hello {
    pub fn new() -> Result<Self> {
        random().map(Self)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &self.0].concat()
    }

    /// `None` unless the `challenge` proves the credentials.
    pub fn answer(&self, credentials: &Credentials, challenge: &[u8], label: &[u8]) -> Option<Vec<u8>> {
        let (nonce, shown) = challenge.split_first_chunk()?;
        let nonces = [self.0, *nonce];
        let is_proven = credentials.proof(b'L', &nonces, &[]) == *shown;
        is_proven.then(|| [credentials.proof(b'D', &nonces, label).as_bytes(), label].concat())
    }
}

/// The listener's side, from its challenge on.
pub struct Challenge([Nonce; 2]);

impl Challenge {
    /// `None` unless `hello` is one.
    pub fn new(hello: &[u8]) -> Option<Self> {
        Some(Self([hello.strip_prefix(MAGIC)?.try_into().ok()?, random().ok()?]))
    }

    pub fn to_bytes(&self, credentials: &Credentials) -> Vec<u8> {
        [&self.0[1][..], credentials.proof(b'L', &self.0, &[]).as_bytes()].concat()
    }

    /// The dialler's label, if its `answer` proves the credentials.
    pub fn check<'a>(&self, credentials: &Credentials, answer: &'a [u8]) -> Option<&'a [u8]> {
        let (shown, label) = answer.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        (credentials.proof(b'D', &self.0, label) == *shown).then_some(label)
    }
}

impl Credentials {
    /// A `Hash` is compared in constant time.
    fn proof(&self, side: u8, nonces: &[Nonce; 2], label: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[&[side], &self.name[..], nonces.as_flattened(), label].concat())
    }
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(refused("draw random bytes"))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Credentials = Credentials { key: [1; 32], name: [2; 8] };

    #[test]
    fn only_the_same_key_and_name_are_proven() {
        let hello = Hello::new().unwrap();
        let challenge = Challenge::new(&hello.to_bytes()).unwrap();
        let answer = hello.answer(&OURS, &challenge.to_bytes(&OURS), b"label").unwrap();
        assert_eq!(challenge.check(&OURS, &answer), Some(&b"label"[..]));
        for other in [Credentials { key: [3; 32], ..OURS }, Credentials { name: [3; 8], ..OURS }] {
            assert_eq!(hello.answer(&OURS, &challenge.to_bytes(&other), b"label"), None);
            assert_eq!(challenge.check(&other, &answer), None);
        }
    }

    #[test]
    fn a_recorded_reflected_or_relabelled_proof_is_useless() {
        let hello = Hello::new().unwrap();
        let challenge = Challenge::new(&hello.to_bytes()).unwrap();
        let (sent, answer) = (challenge.to_bytes(&OURS), hello.answer(&OURS, &challenge.to_bytes(&OURS), b"").unwrap());
        assert_eq!(Challenge::new(&hello.to_bytes()).unwrap().check(&OURS, &answer), None);
        assert_eq!(Hello::new().unwrap().answer(&OURS, &sent, b""), None);
        assert_eq!(challenge.check(&OURS, &sent[size_of::<Nonce>()..]), None);
        assert_eq!(challenge.check(&OURS, &[&answer[..], b"x"].concat()), None);
    }
}
