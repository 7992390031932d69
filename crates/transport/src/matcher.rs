//! Pairing a channel's puts with the peer's offers, whichever comes first.

use oxccl_core::{Result, ensure};
use rustc_hash::FxHashMap;

use crate::{Key, Memory};

/// Far more than any rank has open, so that a faulty peer cannot take all memory.
const MAX_OFFERS: usize = 1 << 20;

/// The puts that wait for an offer, and the offers that wait for a put. `C` is what an offer says of its target.
#[derive(Debug)]
pub struct Matcher<C> {
    puts: FxHashMap<Key, Memory>,
    offers: FxHashMap<Key, (usize, C)>,
}

/// A put that can go.
#[derive(Debug)]
pub struct Matched<C> {
    /// Its key.
    pub key: Key,
    /// Its source, which is as long as the target.
    pub source: Memory,
    /// What the offer said.
    pub credit: C,
}

impl<C> Default for Matcher<C> {
    fn default() -> Self {
        Self { puts: FxHashMap::default(), offers: FxHashMap::default() }
    }
}

impl<C> Matcher<C> {
    /// This end has a put.
    pub fn put(&mut self, key: Key, source: Memory) -> Result<Option<Matched<C>>> {
        let offer = self.offers.remove(&key);
        if offer.is_none() {
            self.puts.insert(key, source);
        }
        offer.map(|offer| matched(key, source, offer)).transpose()
    }

    /// The peer has offered `len` bytes.
    pub fn offer(&mut self, key: Key, len: usize, credit: C) -> Result<Option<Matched<C>>> {
        if let Some(source) = self.puts.remove(&key) {
            return matched(key, source, (len, credit)).map(Some);
        }
        ensure!(self.offers.len() < MAX_OFFERS, Remote, "the peer has made more than {MAX_OFFERS} offers");
        ensure!(self.offers.insert(key, (len, credit)).is_none(), Remote, "the peer made one offer twice");
        Ok(None)
    }
}

fn matched<C>(key: Key, source: Memory, (len, credit): (usize, C)) -> Result<Matched<C>> {
    ensure!(len == source.len, Remote, "the peer offered {len} bytes for a message of {}", source.len);
    Ok(Matched { key, source, credit })
}
