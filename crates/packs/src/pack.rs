//! The file of a pack. Users keep these, so a change to it needs a new version, and a reader for the old.
//!
//! | Bytes | Holds |
//! |---|---|
//! | 8 | `OXCCLPAK` |
//! | 4 | The format's version, little-endian |
//! | | The [`Index`], in postcard's wire format |
//! | | Each entry's image, deflated by itself |
//! | 32 | The BLAKE3 hash of all before it |
//!
//! Every version keeps the first two and the last, by which an older reader tells a later pack from a damaged one.

use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use oxccl_core::{Result, ensure, error, limits, read_file};
use serde::{Deserialize, Serialize};

use crate::{Image, Sources, Target};

const MAGIC: &[u8; 8] = b"OXCCLPAK";
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 32;

/// Far more than any pack or image, and any index.
pub(crate) const MAX_BYTES: usize = 256 << 20;
const MAX_INDEX_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
struct Index {
    target: String,
    release: String,
    fingerprint: [u8; 32],
    entries: Vec<Entry>,
}

/// One program in a pack.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Its name, such as `collectives`.
    pub program: String,
    /// The name and version of what compiled it.
    pub compiler: String,
    /// The major release of CUDA that the driver must serve, or 0.
    pub cuda_release: u32,
    /// The size of its image.
    pub bytes: u32,
    deflated_bytes: u32,
}

/// The images of all programs for one target. Its checksum is right.
#[derive(Debug)]
pub struct Pack {
    file: Vec<u8>,
    index: Index,
    target: Target,
    /// Where each entry's image is in the file.
    places: Vec<Range<usize>>,
}

impl Pack {
    /// The same images always give the same bytes.
    pub fn new(target: &Target, sources: &Sources, images: &[Image]) -> Result<Self> {
        let deflated = Vec::from_iter(images.iter().map(|image| compress_to_vec(&image.code, 9)));
        let entry = |(image, deflated): (&Image, &Vec<u8>)| Entry {
            program: image.program.into(),
            compiler: image.compiler.clone(),
            cuda_release: image.cuda_release,
            bytes: image.code.len() as u32,
            deflated_bytes: deflated.len() as u32,
        };
        let index = Index {
            target: target.to_string(),
            release: env!("CARGO_PKG_VERSION").into(),
            fingerprint: sources.fingerprint(),
            entries: images.iter().zip(&deflated).map(entry).collect(),
        };
        let index = postcard::to_stdvec(&index).expect("the index is plain data");
        Self::parse(sealed(&[index, deflated.concat()].concat()))
    }

    /// The pack at `path`, whatever its sources. An error says what is wrong with the file, but not its name.
    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(read_file(path, MAX_BYTES).map_err(|cause| error!(System, "it cannot be read: {cause}"))?)
    }

    pub(crate) fn parse(file: Vec<u8>) -> Result<Self> {
        let damaged = |how: &str| error!(InvalidUsage, "it is damaged: {how}");
        let rest = file.strip_prefix(MAGIC).ok_or_else(|| damaged("it does not start as a kernel pack does"))?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(|| damaged("it is cut short"))?;
        let (body, checksum) = rest.split_last_chunk::<CHECKSUM_BYTES>().ok_or_else(|| damaged("it is cut short"))?;
        let end = file.len() - CHECKSUM_BYTES;
        if blake3::hash(&file[..end]) != *checksum {
            return Err(damaged("its checksum is wrong"));
        }
        let version = u32::from_le_bytes(*version);
        ensure!(version == VERSION, Unsupported, "it has format {version}, and this oxccl reads format {VERSION}");

        let front = &body[..body.len().min(MAX_INDEX_BYTES)];
        let (index, after) = postcard::take_from_bytes::<Index>(front).map_err(|_| damaged("it has no index"))?;
        let texts = index.entries.iter().flat_map(|entry| [&entry.program, &entry.compiler]).chain([&index.release]);
        let is_printable = !texts.flat_map(|text| text.chars()).any(char::is_control);
        let target = Target::of_gpu(&index.target).ok().filter(|_| is_printable);
        let target = target.ok_or_else(|| damaged("a name in its index is malformed"))?;

        let mut next = end - body.len() + front.len() - after.len();
        let places = Vec::from_iter(index.entries.iter().map(|entry| {
            let start = next;
            next += entry.deflated_bytes as usize;
            start..next
        }));
        if next != end || index.entries.iter().any(|entry| !(1..=MAX_BYTES).contains(&(entry.bytes as usize))) {
            return Err(damaged("the sizes in its index are wrong"));
        }
        Ok(Self { file, index, target, places })
    }

    /// Replaces the file at `path` at once, so that no reader finds half of it.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        replace(path, &self.file, 0o666)
    }

    /// What it is for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The version of oxccl that made it.
    pub fn release(&self) -> &str {
        &self.index.release
    }

    /// Its file.
    pub fn bytes(&self) -> &[u8] {
        &self.file
    }

    /// Its programs.
    pub fn entries(&self) -> &[Entry] {
        &self.index.entries
    }

    /// Fails if it is stale. Kernels of other sources may read their arguments in another way.
    pub fn check_sources(&self, sources: &Sources) -> Result<()> {
        let is_current = self.index.fingerprint == sources.fingerprint();
        ensure!(is_current, InvalidUsage, "it is stale: oxccl {} built it from other sources", self.release());
        Ok(())
    }

    /// Inflates one program's image, and no other. Memory is taken as the bytes come.
    pub fn image(&self, program: &str) -> Result<(&Entry, Vec<u8>)> {
        let found = self.entries().iter().zip(&self.places).find(|(entry, _)| entry.program == program);
        let (entry, place) = found.ok_or_else(|| error!(InvalidUsage, "it is damaged: it lacks {program}"))?;
        let code = decompress_to_vec_with_limit(&self.file[place.clone()], entry.bytes as usize).ok();
        let code = code.filter(|code| code.len() == entry.bytes as usize);
        Ok((entry, code.ok_or_else(|| error!(InvalidUsage, "it is damaged: {program} cannot be inflated"))?))
    }
}

/// The file whose index and images are `body`.
pub(crate) fn sealed(body: &[u8]) -> Vec<u8> {
    let mut file = [MAGIC, &VERSION.to_le_bytes()[..], body].concat();
    file.extend(blake3::hash(&file).as_bytes());
    file
}

/// `mode` is narrowed by the umask.
pub(crate) fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    limits::check_file_size(bytes.len(), "write it").map_err(io::Error::other)?;
    let folder = path.parent().expect("the path names a file in a folder");
    let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(mode)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Never write it again: it stands for the files that users have.
    const VERSION_1: &[u8] = include_bytes!("../fixtures/version-1.pack");

    pub fn sources() -> Sources {
        Sources { suite: None, programs: vec![("first.cu", "1"), ("second.cu", "2")], headers: vec![("both.h", "3")] }
    }

    pub fn pack(target: &str, sources: &Sources, cuda_release: u32) -> Pack {
        let image = |program: &'static str| {
            let code = format!("{program} for {target}").repeat(20).into();
            Image { program, compiler: "cc 1.0".into(), cuda_release, code }
        };
        Pack::new(&Target::of_gpu(target).unwrap(), sources, &["first", "second"].map(image)).unwrap()
    }

    #[test]
    fn a_pack_of_version_1_opens_and_is_stale() {
        let pack = Pack::parse(VERSION_1.into()).unwrap();
        assert_eq!((pack.target().name(), pack.release(), pack.entries().len()), ("sm_90", "0.1.0", 2));
        for program in ["first", "second"] {
            let (entry, code) = pack.image(program).unwrap();
            assert_eq!((&*entry.compiler, entry.cuda_release), ("cc 1.0", 12));
            assert_eq!(code, format!("{program} for sm_90").repeat(20).into_bytes());
        }
        assert!(pack.check_sources(&sources()).unwrap_err().message().contains("stale"));
    }

    #[test]
    fn every_cut_and_every_changed_bit_is_noticed() {
        let is_damaged = |file: Vec<u8>| Pack::parse(file).unwrap_err().message().starts_with("it is damaged");
        for byte in 0..VERSION_1.len() {
            assert!(is_damaged(VERSION_1[..byte].into()));
            for bit in 0..8 {
                let mut file = VERSION_1.to_vec();
                file[byte] ^= 1 << bit;
                assert!(is_damaged(file));
            }
        }
        assert!(is_damaged([VERSION_1, &[0]].concat()));
    }

    #[test]
    fn a_later_format_is_named() {
        let mut file = [MAGIC, &2u32.to_le_bytes()[..], b"anything"].concat();
        file.extend(blake3::hash(&file).as_bytes());
        assert!(Pack::parse(file).unwrap_err().message().contains("format 2"));
    }

    #[test]
    fn an_index_with_a_right_checksum_is_still_not_trusted() {
        let altered = |alter: fn(&mut Index)| {
            let Pack { file, mut index, places, .. } = Pack::parse(VERSION_1.into()).unwrap();
            alter(&mut index);
            let body = [&postcard::to_stdvec(&index).unwrap(), &file[places[0].start..places[1].end]].concat();
            Pack::parse(sealed(&body)).and_then(|pack| pack.image("second").map(drop))
        };
        assert_eq!(altered(|_| ()), Ok(()));
        assert_eq!(altered(|index| index.entries[0].bytes = 1), Ok(()), "the first is not inflated for the second");
        let faults: [fn(&mut Index); 6] = [
            |index| index.entries[0].deflated_bytes = u32::MAX,
            |index| index.entries[1].bytes = u32::MAX,
            |index| index.entries[1].bytes += 1,
            |index| index.entries[1].bytes -= 1,
            |index| index.entries[1].compiler = "\x1b[2J".into(),
            |index| index.target = "../sm_90".into(),
        ];
        for fault in faults {
            assert!(altered(fault).unwrap_err().message().starts_with("it is damaged"));
        }
    }

    #[test]
    fn any_change_to_the_sources_makes_it_stale() {
        let pack = pack("gfx942", &sources(), 0);
        assert_eq!(pack.check_sources(&sources()), Ok(()));
        let changes: [fn(&mut Sources); 3] =
            [|it| it.headers[0].1 = "4", |it| it.programs[1].1 = "", |it| it.programs.push(("third.cu", ""))];
        for change in changes {
            let mut other = sources();
            change(&mut other);
            assert!(pack.check_sources(&other).is_err());
        }
    }
}
