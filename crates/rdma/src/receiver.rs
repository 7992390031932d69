//! A channel's offers.

use std::ptr;
use std::sync::Arc;

use oxccl_core::{Result, ensure, error};
use oxccl_transport::{Key, Memory};
use rustc_hash::FxHashMap;

use crate::buffer::{Buffer, SLOT_BYTES, SLOTS, STAGING_BYTES, slot_offset};
use crate::job::{Job, Purpose};
use crate::place::Place;
use crate::rails::{Rails, Report};
use crate::record::Record;
use crate::registry::Registry;

pub struct Receiver {
    registry: Arc<Registry>,
    max_segments: usize,
    flushes: bool,
    offers: FxHashMap<Key, Offer>,
    /// For targets that are not registered, or have more segments than the peer takes.
    staging: Option<Buffer>,
    /// The offers that are filled, for the owner.
    pub landed: Vec<Key>,
}

struct Offer {
    target: Memory,
    place: Option<Place>,
    is_staged: bool,
    missing: usize,
    /// The copies or flushes that are under way.
    jobs: usize,
    /// A bit for each rail whose NIC has written here since the last flush.
    rails: u8,
}

impl Receiver {
    pub fn new(registry: Arc<Registry>, max_segments: usize, flushes: bool) -> Self {
        Self { registry, max_segments, flushes, offers: FxHashMap::default(), staging: None, landed: Vec::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.offers.is_empty()
    }

    /// Whether an offer waits for our own NICs.
    pub fn has_jobs(&self) -> bool {
        self.offers.values().any(|offer| offer.jobs > 0)
    }

    pub fn offer(&mut self, key: Key, target: Memory, rails: &mut Rails) -> Result<()> {
        let (place, len) = (self.registry.find_for_message(target)?, target.len);
        let direct = place.as_ref().filter(|place| place.touched(len).len() <= self.max_segments);
        let directions = direct.map(|place| place.directions(len));
        let is_staged = directions.is_none() && len > 0;
        if is_staged && self.staging.is_none() {
            let staging = self.staging.insert(Buffer::new(&self.registry, STAGING_BYTES)?);
            rails.stream.push(&Record::Staging(staging.place.directions(STAGING_BYTES)), &[]);
        }
        let twin = self.offers.insert(key, Offer { target, place, is_staged, missing: len, jobs: 0, rails: 0 });
        ensure!(twin.is_none(), Internal, "two offers have the key {key:?}");
        rails.stream.push(&Record::Offer { key, len, target: directions }, &[]);
        Ok(())
    }

    pub fn take_written(&mut self, key: Key, len: usize, used_rails: u8, rails: &mut Rails) -> Result<()> {
        let offer = open_offer(&mut self.offers, key, false)?;
        let missing = offer.missing;
        ensure!(len == missing && len == offer.target.len, Remote, "the peer wrote {len} bytes of {missing}");
        let are_known = used_rails & !rails.all() == 0 && (used_rails == 0) == (len == 0);
        ensure!(are_known, Remote, "the peer wrote over rails that do not exist");
        (offer.missing, offer.rails) = (0, used_rails);
        self.settle(key, rails)
    }

    pub fn take_staged(&mut self, key: Key, offset: usize, len: usize, slot: u8, rails: &mut Rails) -> Result<()> {
        let offer = open_offer(&mut self.offers, key, true)?;
        let fits = (1..=SLOT_BYTES.min(offer.missing)).contains(&len) && offset <= offer.target.len - len;
        ensure!(
            fits && slot < SLOTS,
            Remote,
            "the peer staged {len} bytes at {offset} in slot {slot}, which do not fit"
        );
        let staging = self.staging.as_ref().expect("a staged offer has made it");
        offer.missing -= len;
        if let Some(place) = offer.place.as_ref().filter(|_| offer.target.is_on_device) {
            let source = Some(staging.place.at(slot_offset(slot)));
            offer.jobs += 1;
            return rails
                .do_locally(0, Job { purpose: Purpose::Copy { key, slot }, source, target: place.at(offset), len });
        }
        // SAFETY: the part lies in the offer, which is the owner's host memory until it lands.
        unsafe { ptr::copy_nonoverlapping(staging.bytes(slot_offset(slot), len), offer.target.at(offset), len) };
        rails.stream.push(&Record::Emptied(slot), &[]);
        self.settle(key, rails)
    }

    /// One of its jobs has finished.
    pub fn take_report(&mut self, report: Report, rails: &mut Rails) -> Result<()> {
        let (Purpose::Copy { key, .. } | Purpose::Flush { key }) = report.purpose else {
            unreachable!("it is the sender's")
        };
        let offer = self.offers.get_mut(&key).expect("an offer outlasts its jobs");
        offer.jobs -= 1;
        if let Purpose::Copy { slot, .. } = report.purpose {
            offer.rails |= 1 << report.rail;
            rails.stream.push(&Record::Emptied(slot), &[]);
        }
        self.settle(key, rails)
    }

    /// Lands an offer that is full. A completion goes to host memory, and may overtake writes on their way to a GPU, so
    /// first each NIC that wrote there reads from each segment.
    fn settle(&mut self, key: Key, rails: &mut Rails) -> Result<()> {
        let Some(offer) = self.offers.get_mut(&key).filter(|offer| offer.missing == 0 && offer.jobs == 0) else {
            return Ok(());
        };
        let (unflushed, len) = (std::mem::take(&mut offer.rails), offer.target.len);
        if let Some(place) = offer.place.as_ref().filter(|_| offer.target.is_on_device && self.flushes) {
            for rail in (0..u8::BITS as usize).filter(|rail| unflushed & 1 << rail != 0) {
                offer.jobs += 1;
                rails.do_locally(
                    rail,
                    Job { purpose: Purpose::Flush { key }, source: None, target: place.clone(), len },
                )?;
            }
        }
        if offer.jobs == 0 {
            self.offers.remove(&key);
            self.landed.push(key);
        }
        Ok(())
    }
}

fn open_offer(offers: &mut FxHashMap<Key, Offer>, key: Key, is_staged: bool) -> Result<&mut Offer> {
    let offer = offers.get_mut(&key).filter(|offer| offer.is_staged == is_staged);
    offer.ok_or_else(|| error!(Remote, "the peer has answered an offer that was not made"))
}
