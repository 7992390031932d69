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
    /// For sources that are not registered.
    staging: Option<Buffer>,
    own_slots: Slots,
    peer_staging: Option<Place>,
    peer_slots: Slots,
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

impl Sender {
    pub fn new(registry: Arc<Registry>, max_segments: usize) -> Self {
        Self {
            registry,
            max_segments,
            matcher: Matcher::default(),
            puts: FxHashMap::default(),
            ready: VecDeque::new(),
            staging: None,
            own_slots: Slots::default(),
            peer_staging: None,
            peer_slots: Slots::default(),
            shares: Vec::new(),
            reusable: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.puts.is_empty()
    }

    pub fn put(&mut self, key: Key, source: Memory, rails: &mut Rails) -> Result<()> {
        let (place, len) = (self.registry.find_for_message(source)?, source.len);
        if place.is_none() && len > 0 && self.staging.is_none() {
            self.staging = Some(Buffer::new(&self.registry, STAGING_BYTES)?);
        }
        let twin = self.puts.insert(key, Put { place, len, unplaced: len, unfinished: len, rails: 0 });
        ensure!(twin.is_none(), Internal, "two puts have the key {key:?}");
        self.matcher.put(key, source).map(|matched| self.start(matched, rails))
    }

    pub fn take_offer(&mut self, key: Key, len: usize, target: Option<Directions>, rails: &mut Rails) -> Result<()> {
        let target = target.map(|target| Place::of_peer(target, len, self.max_segments)).transpose()?;
        ensure!(target.is_some() || len == 0 || self.peer_staging.is_some(), Remote, "the peer's offer has no target");
        self.matcher.offer(key, len, target).map(|matched| self.start(matched, rails))
    }

    pub fn take_staging(&mut self, directions: Directions) -> Result<()> {
        let earlier = self.peer_staging.replace(Place::of_peer(directions, STAGING_BYTES, 1)?);
        ensure!(earlier.is_none(), Remote, "the peer has named a second staging buffer");
        Ok(())
    }

    pub fn take_emptied(&mut self, slot: u8) -> Result<()> {
        ensure!(self.peer_slots.free(slot), Remote, "the peer has emptied slot {slot}, which was not in use");
        Ok(())
    }

    /// Makes jobs of the puts that are ready, while the rails and the staging buffers have room. A slot is taken only
    /// for a put that has its offer, so each comes back, in whatever order puts and offers are made.
    pub fn feed(&mut self, rails: &mut Rails) {
        while let Some(Ready { key, source, target, offset }) = self.ready.front_mut().filter(|_| rails.wants_jobs()) {
            let (key, place, left) = (*key, &self.puts[key].place, source.len - *offset);
            if let (Some(place), Some(target)) = (place, &target) {
                rails.scheduler.divide(left.min(rails.scheduler.portion()), &mut self.shares);
                for (lane, len) in self.shares.drain(..) {
                    let purpose = Purpose::Put { key, offset: *offset, own_slot: None, peer_slot: None };
                    rails.send(lane, Job { purpose, source: Some(place.at(*offset)), target: target.at(*offset), len });
                    *offset += len;
                }
            } else if place.is_none() && self.own_slots.are_full() || target.is_none() && self.peer_slots.are_full() {
                return;
            } else {
                let len = left.min(SLOT_BYTES);
                let (own_slot, from) = match (place, &self.staging) {
                    (Some(place), _) => (None, place.at(*offset)),
                    (None, staging) => {
                        let (slot, staging) = (self.own_slots.take(), staging.as_ref().expect("`put` has made it"));
                        // SAFETY: the source is the owner's host memory until the put ends, and the slot is free.
                        unsafe {
                            ptr::copy_nonoverlapping(source.at(*offset), staging.bytes(slot_offset(slot), len), len)
                        };
                        (Some(slot), staging.place.at(slot_offset(slot)))
                    }
                };
                let (peer_slot, to) = match (target, &self.peer_staging) {
                    (Some(target), _) => (None, target.at(*offset)),
                    (None, staging) => {
                        let (slot, staging) = (self.peer_slots.take(), staging.as_ref().expect("checked in the offer"));
                        (Some(slot), staging.at(slot_offset(slot)))
                    }
                };
                let (lane, purpose) =
                    (rails.scheduler.pick(len), Purpose::Put { key, offset: *offset, own_slot, peer_slot });
                rails.send(lane, Job { purpose, source: Some(from), target: to, len });
                *offset += len;
            }
            if *offset == source.len {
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
                own_slot.into_iter().for_each(|slot| _ = self.own_slots.free(slot));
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
