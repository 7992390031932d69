//! The thread that tells each host's hub which other hub to join.
//!
//! It runs in the process that made the id, where one serves all ids, or under `NCCL_COMM_ID` in rank 0's. It knows no
//! id's secret and carries no data: a hub visits once, proves the id's *ticket*, and leaves with a contact. It ends
//! once this process has used each of its ids, and those communicators are gone.

pub mod desk;
mod service;

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl_core::settings::{Family, SocketSettings};
use oxccl_core::{Result, forks};

use self::desk::Topic;
pub use self::desk::{Answer, Request};
use self::service::Service;
use crate::contact::{Contact, Place, digest};
use crate::dial::Dialling;
use crate::endpoint::Endpoint;
use crate::id::{Ticket, Venue, ticket_key};
use crate::interfaces::{self, Interface};
use crate::proof::{Credentials, random};
use crate::{Port, UniqueId};

struct Matchmaker {
    service: Service,
    key: LeaseKey,
    leases: usize,
    /// `None` at an endpoint.
    maker: Option<Maker>,
}

/// What a matchmaker puts into new ids.
struct Maker {
    contact: Contact,
    family: Option<Family>,
    ticket: Ticket,
    /// The fingerprints of the ids that no rank of this process has used. Others may, so they keep it running.
    unused: HashSet<u64>,
}

/// The process, the namespace, and a hash of the ticket.
type LeaseKey = (u32, Place, [u8; 32]);

fn lease_key(id: &UniqueId) -> LeaseKey {
    (forks(), Place::here(), digest(&id.ticket()))
}

/// This process's matchmakers.
fn running() -> MutexGuard<'static, Vec<Matchmaker>> {
    // One for each generation of forks: a child has neither its parent's threads, nor the one that may hold the lock.
    static RUNNING: [Mutex<Vec<Matchmaker>>; 64] = [const { Mutex::new(Vec::new()) }; 64];
    RUNNING[forks() as usize % RUNNING.len()].lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes an id, and sees that a matchmaker runs for it.
pub fn make_id(settings: &SocketSettings) -> Result<UniqueId> {
    let addresses: Vec<_> = interfaces::choose(&Interface::all()?, settings)?.iter().map(|it| it.address).collect();
    let is_everywhere = settings.interfaces.is_none();
    let serves = |Maker { contact, family, .. }: &&mut Maker| {
        let listens = if is_everywhere { *family == settings.family } else { contact.addresses == addresses };
        contact.is_near() && contact.is_everywhere == is_everywhere && listens
    };
    let mut running = running();
    if let Some(maker) = running.iter_mut().filter_map(|matchmaker| matchmaker.maker.as_mut()).find(serves) {
        maker.contact.addresses = addresses;
        return maker.make_id();
    }
    let ticket = random()?;
    let port = Port::open_tcp(ticket_key(&ticket), settings)?;
    let mut maker = Maker { contact: port.contact().clone(), family: settings.family, ticket, unused: HashSet::new() };
    let (id, service) = (maker.make_id()?, Service::start(port, false, settings.silence_timeout)?);
    running.push(Matchmaker { service, key: lease_key(&id), leases: 0, maker: Some(maker) });
    Ok(id)
}

impl Maker {
    fn make_id(&mut self) -> Result<UniqueId> {
        let id = UniqueId::of(random()?, self.ticket, &Venue::Maker(self.contact.clone()));
        self.unused.insert(id.fingerprint());
        Ok(id)
    }
}

/// Starts a visit to the matchmaker of `id`, if it has one. The label is the id's topic, and then the `errand`.
pub fn dial(id: &UniqueId, errand: &[u8], settings: &SocketSettings) -> Option<Result<Dialling>> {
    let label = [&id.key("topic")[..size_of::<Topic>()], errand].concat();
    let to = |addresses| Dialling::to(addresses, credentials_at_endpoint(id), &label, settings);
    match id.venue() {
        Venue::Maker(contact) => Some(Dialling::new(&contact, id.ticket(), &label, contact.is_near(), settings)),
        Venue::Address { endpoint, .. } => Some(endpoint.resolve(settings).and_then(to)),
        Venue::Here { .. } => None,
    }
}

/// Whether the matchmaker of `id` ends with this process.
pub fn runs_here(id: &UniqueId) -> bool {
    let key = lease_key(id);
    running().iter().any(|matchmaker| matchmaker.key == key)
}

fn credentials_at_endpoint(id: &UniqueId) -> Credentials {
    Credentials { key: id.ticket(), name: [0; 8] }
}

/// Keeps a matchmaker running for a communicator, and for the ids derived from its own.
#[derive(Debug)]
pub struct Lease(LeaseKey);

impl Lease {
    /// For the first rank to use an id in the process that made it.
    pub fn for_made(id: &UniqueId) -> Option<Self> {
        running().iter_mut().find_map(|Matchmaker { key, leases, maker, .. }| {
            maker.as_mut()?.unused.take(&id.fingerprint())?;
            *leases += 1;
            Some(Self(*key))
        })
    }

    pub fn at(endpoint: &Endpoint, id: &UniqueId, settings: &SocketSettings) -> Result<Self> {
        // The ticket depends on the endpoint, and so tells them apart.
        let (key, mut running) = (lease_key(id), running());
        match running.iter_mut().find(|matchmaker| matchmaker.key == key) {
            Some(matchmaker) => matchmaker.leases += 1,
            None => {
                let credentials = credentials_at_endpoint(id);
                let port = Port::with(credentials.key, Contact::near(credentials.name), endpoint.listen(settings)?)?;
                let service = Service::start(port, true, settings.silence_timeout)?;
                running.push(Matchmaker { service, key, leases: 1, maker: None });
            }
        }
        Ok(Self(key))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The lock is held until the port is free again.
        let mut running = running();
        if let Some(index) = running.iter().position(|matchmaker| matchmaker.key == self.0) {
            let Matchmaker { leases, maker, .. } = &mut running[index];
            *leases -= 1;
            if *leases == 0 && maker.as_ref().is_none_or(|maker| maker.unused.is_empty()) {
                running.swap_remove(index).service.stop();
            }
        }
    }
}
