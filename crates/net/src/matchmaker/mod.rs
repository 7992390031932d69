//! The thread that tells each host's hub which other hub to join.
//!
//! It runs in the process that made the id, where one serves all ids, or under `NCCL_COMM_ID` in rank 0's. It knows no
//! id's secret and carries no data: a hub visits once, proves the id's *ticket*, and leaves with a contact.

mod desk;
mod service;

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl_core::Result;
use oxccl_core::settings::{Family, SocketSettings};

pub use self::desk::{Answer, Request};
use self::service::Service;
use crate::contact::{Contact, Place};
use crate::endpoint::Endpoint;
use crate::id::{Ticket, ticket_key};
use crate::interfaces::{self, Interface};
use crate::proof::{Credentials, random};
use crate::unshared::forks;
use crate::{Port, UniqueId};

/// This process's matchmakers.
struct Running {
    /// A forked child has none of them.
    forks: u32,
    for_made_ids: Vec<(Contact, Option<Family>, Ticket)>,
    /// With the number of leases on each.
    at_endpoints: Vec<(LeaseKey, usize, Service)>,
}

type LeaseKey = (u32, Place, [u8; 32]);

fn running() -> MutexGuard<'static, Running> {
    static RUNNING: Mutex<Running> =
        Mutex::new(Running { forks: 0, for_made_ids: Vec::new(), at_endpoints: Vec::new() });
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    if mem::replace(&mut running.forks, forks()) != forks() {
        running.for_made_ids.clear();
        // The handles are of threads that do not exist here.
        mem::forget(mem::take(&mut running.at_endpoints));
    }
    running
}

/// The matchmaker for an id that is made now. It stays until the process ends, since ids may be derived at any time.
pub fn for_new_id(settings: &SocketSettings) -> Result<(Contact, Ticket)> {
    let addresses: Vec<_> = interfaces::choose(&Interface::all()?, settings)?.iter().map(|it| it.address).collect();
    let mut running = running();
    let serves = |(contact, family, _): &&(Contact, _, _)| {
        let is_everywhere = settings.interfaces.is_none();
        let listens = if is_everywhere { *family == settings.family } else { contact.addresses == addresses };
        contact.is_near() && contact.is_everywhere == is_everywhere && listens
    };
    if let Some((contact, _, ticket)) = running.for_made_ids.iter().find(serves) {
        return Ok((Contact { addresses, ..contact.clone() }, *ticket));
    }
    let ticket = random()?;
    let port = Port::open_tcp(ticket_key(&ticket), settings)?;
    let contact = port.contact().clone();
    Service::start(port, false, settings.silence_timeout)?;
    running.for_made_ids.push((contact.clone(), settings.family, ticket));
    Ok((contact, ticket))
}

pub fn credentials_at_endpoint(id: &UniqueId) -> Credentials {
    Credentials { key: id.ticket(), name: [0; 8] }
}

/// Keeps a matchmaker at an endpoint running.
#[derive(Debug)]
pub struct Lease(LeaseKey);

impl Lease {
    pub fn take(id: &UniqueId, endpoint: &Endpoint, settings: &SocketSettings) -> Result<Self> {
        let Credentials { key, name } = credentials_at_endpoint(id);
        // The ticket depends on the endpoint, and so tells them apart.
        let (lease_key, mut running) = ((forks(), Place::here(), *blake3::hash(&key).as_bytes()), running());
        match running.at_endpoints.iter_mut().find(|(other, ..)| *other == lease_key) {
            Some((_, leases, _)) => *leases += 1,
            None => {
                let port = Port::with(key, Contact::near(name), endpoint.listen(settings)?)?;
                running.at_endpoints.push((lease_key, 1, Service::start(port, true, settings.silence_timeout)?));
            }
        }
        Ok(Self(lease_key))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // The lock is held until the port is free again.
        let all = &mut running().at_endpoints;
        if let Some(index) = all.iter().position(|(key, ..)| *key == self.0) {
            all[index].1 -= 1;
            if all[index].1 == 0 {
                all.swap_remove(index).2.stop();
            }
        }
    }
}
