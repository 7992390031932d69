//! A channel's puts.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use oxccl_core::{Result, ensure};
use oxccl_transport::{Key, Matched, Matcher, Memory};
use rustc_hash::FxHashMap;

use crate::buffer::{Buffer, SLOT_BYTES, STAGING_BYTES, Slots, slot_offset};
use crate::job::{Job, Purpose};
use crate::place::{Directions, Place};
use crate::rails::{Rails, Report, Stage};
use crate::record::Record;
use crate::registry::Registry;

pub struct Sender {
    registry: Arc<Registry>,
    max_segments: usize,
    matcher: Matcher<Option<Place>>,
    puts: FxHashMap<Key, Put>,
    /// The puts that have their offer, and bytes that no job has yet.
    ready: VecDeque<Ready>,
    staging: Staging,
    shares: Vec<(usize, usize)>,
    /// The puts that have ended, for the owner.
    pub reusable: Vec<Key>,
}

struct Put {
    /// None if the source is to be staged.
    place: Option<Place>,
    len: usize,
    unplaced: usize,
    unfinished: usize,
    /// A bit for each rail that has carried some of it.
    rails: u8,
}

struct Ready {
    key: Key,
    source: Memory,
    /// None if the peer stages it.
    target: Option<Place>,
    offset: usize,
}

/// The buffers for sources and for targets that cannot be reached directly.
#[derive(Default)]
struct Staging {
    own: Option<Buffer>,
    own_slots: Slots,
    peer: Option<Place>,
    peer_slots: Slots,
}

impl Sender {
    pub fn new(registry: Arc<Registry>, max_segments: usize) -> Self {
        Self {
            registry,
            max_segments,
            matcher: Matcher::default(),
            puts: FxHashMap::default(),
            ready: VecDeque::new(),
            staging: Staging::default(),
            shares: Vec::new(),
            reusable: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.puts.is_empty()
    }

    pub fn put(&mut self, key: Key, source: Memory, rails: &mut Rails) -> Result<()> {
        let (place, len) = (self.registry.find_for_message(source)?, source.len);
        if place.is_none() && len > 0 && self.staging.own.is_none() {
            self.staging.own = Some(Buffer::new(&self.registry, STAGING_BYTES)?);
        }
        let twin = self.puts.insert(key, Put { place, len, unplaced: len, unfinished: len, rails: 0 });
        ensure!(twin.is_none(), Internal, "two puts have the key {key:?}");
        self.matcher.put(key, source).map(|matched| self.start(matched, rails))
    }

    pub fn take_offer(&mut self, key: Key, len: usize, target: Option<Directions>, rails: &mut Rails) -> Result<()> {
        let target = target.map(|target| Place::of_peer(target, len, self.max_segments)).transpose()?;
        ensure!(target.is_some() || len == 0 || self.staging.peer.is_some(), Remote, "the peer's offer has no target");
        self.matcher.offer(key, len, target).map(|matched| self.start(matched, rails))
    }

    pub fn take_staging(&mut self, directions: Directions) -> Result<()> {
        let earlier = self.staging.peer.replace(Place::of_peer(directions, STAGING_BYTES, 1)?);
        ensure!(earlier.is_none(), Remote, "the peer has named a second staging buffer");
        Ok(())
    }

    pub fn take_emptied(&mut self, slot: u8) -> Result<()> {
        ensure!(self.staging.peer_slots.free(slot), Remote, "the peer has emptied slot {slot}, which was not in use");
        Ok(())
    }

    /// Makes jobs of the puts that are ready, while the rails and the staging buffers have room. A slot is taken only
    /// for a put that has its offer, so each comes back, in whatever order puts and offers are made.
    pub fn feed(&mut self, rails: &mut Rails) {
        while let Some(ready) = self.ready.front_mut().filter(|_| rails.wants_jobs()) {
            match (&self.puts[&ready.key].place, &ready.target) {
                (Some(source), Some(target)) => {
                    let portion = rails.scheduler.portion().min(ready.source.len - ready.offset);
                    rails.scheduler.divide(portion, &mut self.shares);
                    for (lane, len) in self.shares.drain(..) {
                        let Ready { key, offset, .. } = *ready;
                        let purpose = Purpose::Put { key, offset, own_slot: None, peer_slot: None };
                        let (source, target) = (Some(source.at(offset)), target.at(offset));
                        rails.send(lane, Job { purpose, source, target, len });
                        ready.offset += len;
                    }
                }
                (source, _) => {
                    let Some(job) = self.staging.next_job(ready, source.as_ref()) else { return };
                    ready.offset += job.len;
                    let lane = rails.scheduler.pick(job.len);
                    rails.send(lane, job);
                }
            }
            if ready.offset == ready.source.len {
                self.ready.pop_front();
            }
        }
    }

    /// Takes in a report on one of its jobs.
    pub fn take_report(&mut self, Report { stage, purpose, len, rail }: Report, rails: &mut Rails) {
        let Purpose::Put { key, offset, own_slot, peer_slot } = purpose else { unreachable!("it is the receiver's") };
        let put = self.puts.get_mut(&key).expect("a put outlasts its jobs");
        match (stage, peer_slot) {
            (Stage::Placed, Some(slot)) => rails.stream.push(&Record::Staged { key, offset, len, slot }, &[]),
            (Stage::Placed, None) => {
                (put.unplaced, put.rails) = (put.unplaced - len, put.rails | 1 << rail);
                if put.unplaced == 0 {
                    rails.stream.push(&Record::Written { key, len: put.len, rails: put.rails }, &[]);
                }
            }
            (Stage::Finished, _) => {
                own_slot.into_iter().for_each(|slot| _ = self.staging.own_slots.free(slot));
                put.unfinished -= len;
                if put.unfinished == 0 {
                    self.end(key);
                }
            }
        }
    }

    fn start(&mut self, matched: Option<Matched<Option<Place>>>, rails: &mut Rails) {
        let Some(Matched { key, source, credit: target }) = matched else { return };
        if source.len > 0 {
            return self.ready.push_back(Ready { key, source, target, offset: 0 });
        }
        rails.stream.push(&Record::Written { key, len: 0, rails: 0 }, &[]);
        self.end(key);
    }

    fn end(&mut self, key: Key) {
        self.puts.remove(&key);
        self.reusable.push(key);
    }
}

impl Staging {
    /// The next bytes of a put, with a slot at each end that needs one, if those are free. `place` is its source's.
    fn next_job(&mut self, ready: &Ready, place: Option<&Place>) -> Option<Job> {
        if place.is_none() && self.own_slots.are_full() || ready.target.is_none() && self.peer_slots.are_full() {
            return None;
        }
        let Ready { key, offset, .. } = *ready;
        let len = SLOT_BYTES.min(ready.source.len - offset);
        let (own_slot, source) = match place {
            Some(place) => (None, place.at(offset)),
            None => {
                let (slot, own) = (self.own_slots.take(), self.own.as_ref().expect("the put has made it"));
                // SAFETY: the source is the owner's host memory until the put ends, and the slot is free.
                unsafe { ptr::copy_nonoverlapping(ready.source.at(offset), own.bytes(slot_offset(slot), len), len) };
                (Some(slot), own.place.at(slot_offset(slot)))
            }
        };
        let (peer_slot, target) = match &ready.target {
            Some(target) => (None, target.at(offset)),
            None => {
                let (slot, peer) = (self.peer_slots.take(), self.peer.as_ref().expect("it came before the offer"));
                (Some(slot), peer.at(slot_offset(slot)))
            }
        };
        Some(Job { purpose: Purpose::Put { key, offset, own_slot, peer_slot }, source: Some(source), target, len })
    }
}
