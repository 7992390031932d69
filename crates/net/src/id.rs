//! The value that a communicator's ranks hold in common.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use oxccl_core::settings::{self, SocketSettings};
use oxccl_core::{Error, ErrorKind, Result, Settings, ensure, error, log};
use serde::{Deserialize, Serialize};

use crate::contact::{Contact, Place, digest};
use crate::endpoint::Endpoint;
use crate::{Door, foreign, matchmaker, proof};

const MAGIC: &[u8] = b"oxccl-id";
/// Covers the id's layout, what is derived from it, and the matchmaker's messages. All else has its version in the
/// greeting, where every rank hears of a difference: a rank that cannot read the id can tell nobody.
const ID_VERSION: u8 = 1;

const VERSION: usize = 8;
/// With the version, this is where NCCL looks for an address family. It must find none, or it would try to connect.
const NO_FAMILY: (usize, u8) = (9, 0xff);
const SECRET: Range<usize> = 10..26;
const TICKET: Range<usize> = 26..42;
const VENUE: Range<usize> = 42..120;
const CHECKSUM: Range<usize> = 120..128;
/// What a wrapped id starts with.
const NONCE_BYTES: usize = 16;

/// What the matchmaker asks for. Ids with different secrets may share one.
pub type Ticket = [u8; 16];

/// Where an id's ranks meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Venue {
    /// In one network namespace. If the secret can be guessed, they must be one user's.
    Here { place: Place, is_for_one_user: bool },
    /// Anywhere, through the matchmaker of the process that made the id.
    Maker(Contact),
    /// Anywhere, through a matchmaker that rank 0 runs, or that an earlier communicator's rank 0 does.
    Address { endpoint: Endpoint, rank_0_listens: bool },
}

/// Names a communicator before it exists. One process makes it and passes it to the ranks by any means.
///
/// It holds a secret: whoever has it can join the communicator and read its data. Use each id once.
/// As text it is 256 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The size of an id, which is that of NCCL's.
    pub const BYTES: usize = 128;

    /// Makes a new id. Ranks on other hosts find each other through this process, so it must run until they have.
    ///
    /// For that, one thread listens on a TCP port, however many ids there are. An unused id needs no cleaning up. With
    /// `NCCL_COMM_ID` set nothing is started, and every process gets the same id.
    pub fn new() -> Result<Self> {
        Self::by_settings(|settings| match &settings.comm_id {
            Some(endpoint) => Self::for_job("", Some(endpoint), settings),
            None => Self::made_with(settings),
        })
    }

    /// A new id that only this process knows, whatever `NCCL_COMM_ID` says.
    #[doc(hidden)]
    pub fn random() -> Result<Self> {
        Self::by_settings(Self::made_with)
    }

    /// A new id for ranks in this network namespace alone. It opens nothing, whatever the settings.
    #[doc(hidden)]
    pub fn local() -> Result<Self> {
        Ok(Self::of(proof::random()?, Ticket::default(), &Venue::Here { place: Place::here(), is_for_one_user: false }))
    }

    /// The id that all processes of a `job` work out alike. They meet at `endpoint`, or else in this namespace.
    #[doc(hidden)]
    pub fn for_job(job: &str, endpoint: Option<&settings::Endpoint>, settings: &SocketSettings) -> Result<Self> {
        let address = endpoint.map(|endpoint| endpoint.to_string().to_ascii_lowercase()).unwrap_or_default();
        let secret = settings.secret.as_ref().map_or("", |secret| &secret.0);
        let ticket: Ticket = digest(format!("oxccl ticket\0{address}\0{secret}").as_bytes());
        let (venue, user) = match endpoint {
            Some(endpoint) => {
                (Venue::Address { endpoint: Endpoint::new(endpoint, settings)?, rank_0_listens: true }, 0)
            }
            None => (Venue::Here { place: Place::here(), is_for_one_user: true }, rustix::process::geteuid().as_raw()),
        };
        Ok(Self::of(digest(&[&ticket[..], &user.to_le_bytes(), job.as_bytes()].concat()), ticket, &venue))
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
            return Err(foreign::refusal(&id.0));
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
        let has_venue = postcard::from_bytes::<Venue>(&bytes[VENUE]).is_ok();
        ensure!(has_venue, InvalidArgument, "the unique id (commId) is damaged: it does not say where to meet");
        Ok(id)
    }

    /// The `index`-th of a series of ids that every holder of this one can work out.
    #[doc(hidden)]
    pub fn derive(&self, series: &str, index: u64) -> Self {
        self.mixed(series, &index.to_le_bytes()).with_no_listener()
    }

    /// As [`Self::derive`], for communicators that need no earlier one: under `NCCL_COMM_ID` their rank 0 listens.
    #[doc(hidden)]
    pub fn for_launch(&self, index: u64) -> Self {
        self.mixed("launch", &index.to_le_bytes())
    }

    /// A number that tells ids apart, and gives nothing of the secret away.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> u64 {
        u64::from_le_bytes(*self.0[CHECKSUM].first_chunk().expect("the checksum has 8 bytes"))
    }

    /// A value that only holders of the id know. One purpose's key tells nothing of another's.
    #[doc(hidden)]
    pub fn key(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(&format!("oxccl {purpose}"), &self.0[SECRET])
    }

    /// The same secret, for ranks in this network namespace alone.
    #[doc(hidden)]
    pub fn localized(&self) -> Self {
        self.at(&Venue::Here { place: Place::here(), is_for_one_user: self.is_for_one_user() })
    }

    /// Says that a lone rank has used it, so that nobody is listened for.
    #[doc(hidden)]
    pub fn spend(&self) {
        drop(self.lease());
    }

    /// Has the others listened for as long as the result lives, and no longer. For the process that made the id.
    #[doc(hidden)]
    pub fn lease(&self) -> Door {
        Door { entrance: None, _lease: matchmaker::Lease::for_made(self) }
    }

    /// Another id, in a form that only holders of this one can read. It can cross the network.
    #[doc(hidden)]
    pub fn wrap(&self, other: &Self) -> Result<Vec<u8>> {
        let nonce: [u8; NONCE_BYTES] = proof::random()?;
        Ok([&nonce[..], &self.masked(&nonce, &other.0)].concat())
    }

    /// Undoes [`Self::wrap`].
    #[doc(hidden)]
    pub fn unwrap(&self, wrapped: &[u8]) -> Result<Self> {
        let (nonce, bytes) = wrapped.split_at(wrapped.len().min(NONCE_BYTES));
        Self::from_bytes(&self.masked(nonce, bytes))
    }

    fn masked(&self, nonce: &[u8], bytes: &[u8]) -> Vec<u8> {
        let mut mask = [0; Self::BYTES];
        blake3::Hasher::new_keyed(&self.key("wrapping")).update(nonce).finalize_xof().fill(&mut mask);
        bytes.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
    }

    /// Other bad settings are left for set-up to refuse on every rank. Here only one would hear, and the rest would
    /// wait for its id.
    fn by_settings(make: impl FnOnce(&SocketSettings) -> Result<Self>) -> Result<Self> {
        match Settings::from_env() {
            Ok(settings) => make(&settings.socket),
            Err(error) if error.message().starts_with("NCCL_COMM_ID") => Err(error),
            // Nothing may listen where the user did not want it to.
            Err(error) if error.message().starts_with("NCCL_SOCKET_") => Self::local_because(&error),
            Err(error) => make(&Settings::despite_errors().socket).or_else(|_| Self::local_because(&error)),
        }
    }

    fn local_because(error: &Error) -> Result<Self> {
        log!(Bootstrap, "this unique id will serve only ranks on this host: {error}");
        Self::local()
    }

    pub(crate) fn made_with(settings: &SocketSettings) -> Result<Self> {
        match matchmaker::make_id(settings) {
            // A sandbox that allows no network can still hold a job.
            Err(error) if error.kind() == ErrorKind::System && !oxccl_core::limits::is_limit(&error) => {
                Self::local_because(&error)
            }
            outcome => outcome,
        }
    }

    pub(crate) fn venue(&self) -> Venue {
        postcard::from_bytes(&self.0[VENUE]).expect("it was checked when the id was read")
    }

    /// Where the first rank to come to this network namespace listens.
    pub(crate) fn hub(&self) -> Contact {
        Contact::near(digest(&[&self.key("hub")[..], &self.0[VENUE]].concat()))
    }

    pub(crate) fn ticket(&self) -> [u8; 32] {
        ticket_key(self.0[TICKET].try_into().expect("the lengths are equal"))
    }

    pub(crate) fn is_for_one_user(&self) -> bool {
        matches!(self.venue(), Venue::Here { is_for_one_user: true, .. })
    }

    /// Whether it was worked out and not drawn, so that it may come up again.
    pub(crate) fn is_reusable(&self) -> bool {
        self.is_for_one_user() || matches!(self.venue(), Venue::Address { .. })
    }

    pub(crate) fn renewed(&self, nonce: &[u8]) -> Self {
        if self.is_reusable() { self.mixed("renewal", nonce).with_no_listener() } else { *self }
    }

    pub(crate) fn at(&self, venue: &Venue) -> Self {
        let mut bytes = self.0;
        bytes[VENUE].fill(0);
        postcard::to_slice(venue, &mut bytes[VENUE]).expect("addresses and names are chosen to fit");
        Self::sealed(bytes)
    }

    pub(crate) fn of(secret: [u8; 16], ticket: Ticket, venue: &Venue) -> Self {
        let mut bytes = [0; Self::BYTES];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        bytes[VERSION] = ID_VERSION;
        bytes[NO_FAMILY.0] = NO_FAMILY.1;
        bytes[SECRET].copy_from_slice(&secret);
        bytes[TICKET].copy_from_slice(&ticket);
        Self(bytes).at(venue)
    }

    fn mixed(&self, series: &str, salt: &[u8]) -> Self {
        let (mut bytes, key) = (self.0, self.key(&format!("series {series}")));
        bytes[SECRET].copy_from_slice(&blake3::keyed_hash(&key, salt).as_bytes()[..SECRET.len()]);
        Self::sealed(bytes)
    }

    /// A part of the ranks has another rank 0, which may be on another host.
    fn with_no_listener(self) -> Self {
        match self.venue() {
            Venue::Address { endpoint, .. } => self.at(&Venue::Address { endpoint, rank_0_listens: false }),
            _ => self,
        }
    }

    pub(crate) fn sealed(mut bytes: [u8; Self::BYTES]) -> Self {
        let checksum = blake3::hash(&bytes[..CHECKSUM.start]);
        bytes[CHECKSUM].copy_from_slice(&checksum.as_bytes()[..CHECKSUM.len()]);
        Self(bytes)
    }
}

pub fn ticket_key(ticket: &Ticket) -> [u8; 32] {
    blake3::derive_key("oxccl matchmaker", ticket)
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
