//! One recorder's memory, as indexes of 64-bit words. One thread at a time writes each part, and readers check that
//! it has not changed under them.

use std::sync::atomic::AtomicU64;

use oxccl_core::Collective;

/// How many of a rank's last calls are kept.
pub const KEPT_CALLS: usize = 2048;
/// The most peers that have counters.
pub const LINKS: usize = 1024;

/// The file's name, which readers know it by.
pub const NAME: &str = "oxccl-recorder";
/// The first word of a recorder that is in use is [`MAGIC`] and [`VERSION`].
pub const MAGIC: u64 = u64::from_le_bytes(*b"oxrec\0\0\0");
pub const VERSION: u64 = 1 << 48;

pub const STATE: usize = 0;
/// Two words, for the clock.
pub const ORIGIN: usize = 1;
/// Odd while the notes are being written.
pub const NOTES_EDITION: usize = 3;
pub const NOTES_BYTES: usize = 4;
/// The entries ever begun, and those whose calls have returned with success.
pub const BEGUN: usize = 8;
pub const RETURNED: usize = 9;
/// Not zero if the current call is to get the time of its end.
pub const IS_SLOW: usize = 10;
/// For each collective, the bytes of a part that this rank exchanged with every peer alike.
pub const SHARED_BYTES: usize = 11;
pub const NOTES: usize = 32;
pub const ENTRIES: usize = 2048;
pub const LINK_TABLE: usize = ENTRIES + KEPT_CALLS * ENTRY_WORDS;
/// A multiple of any page's size.
pub const WORDS: usize = 32 << 10;

pub const ENTRY_WORDS: usize = 8;
/// The peer's rank plus one, and then the counters.
pub const LINK_WORDS: usize = 8;

pub type Words = [AtomicU64; WORDS];

const _: () = assert!(SHARED_BYTES + Collective::ALL.len() <= NOTES && LINK_TABLE + LINKS * LINK_WORDS <= WORDS);

/// The first word of the entry with this index.
#[inline(always)]
pub fn entry(index: u64) -> usize {
    ENTRIES + (index % KEPT_CALLS as u64) as usize * ENTRY_WORDS
}
