//! What the crates' entries for the fuzzer share.
//!
//! A crate with a parser has a module `fuzzing`, whose `run` takes any bytes and panics if a property fails. It is
//! built for the targets in `.dev/fuzz`, under the feature of that name, and for the crate's tests, which [`replay`]
//! seeds.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs `entry` on each of a target's seeds, and on beginnings of it.
pub fn replay(target: &str, entry: fn(&[u8])) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.dev/fuzz/seeds").join(target);
    let seeds = Vec::from_iter(fs::read_dir(folder).expect("the target has seeds").flatten().map(|it| it.path()));
    assert!(!seeds.is_empty(), "{target} has no seeds");
    for seed in seeds {
        println!("{}", seed.display());
        let bytes = fs::read(seed).expect("a seed is a file");
        (0..=bytes.len()).rev().step_by(bytes.len() / 16 + 1).for_each(|len| entry(&bytes[..len]));
    }
}

/// The fuzzer's bytes, from which choices are taken off the front.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// A number below `limit`, which is at most 256. It is 0 once the bytes have run out.
    pub fn below(&mut self, limit: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % limit)
    }

    /// Yes or no.
    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    /// The next `N` bytes, filled up with zeros.
    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.below(256) as u8)
    }

    /// The next value as it is on the wire. Whatever is read must survive being written and read again, and not grow.
    pub fn value<T: Serialize + DeserializeOwned>(&mut self) -> Option<T> {
        let (value, rest) = postcard::take_from_bytes::<T>(self.0).ok()?;
        let written = postcard::to_stdvec(&value).expect("what was read can be written");
        let again: T = postcard::from_bytes(&written).expect("what was written can be read");
        assert_eq!(postcard::to_stdvec(&again).as_ref(), Ok(&written));
        assert!(written.len() <= self.0.len() - rest.len());
        self.0 = rest;
        Some(value)
    }
}

/// Gives `read` the path of a file that holds `bytes`.
pub fn with_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let mut file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).expect("a file can be made"));
    file.write_all(bytes).expect("the file has room");
    read(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())
}
