//! The images that have been compiled at run time, kept on disk.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use oxccl_core::{Result, log, read_file};

use crate::pack::{MAX_BYTES, replace};

/// What is stored at `path`, if it is whole; else what `make` gives, stored for next time if that can be done.
pub fn cached(path: &Path, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    if let Some(image) = stored(path) {
        return Ok(image);
    }
    let folder = path.parent().expect("the path names a file in the cache");
    // Ranks that start together compile once: the others wait for the lock, and then find the file.
    let _turn = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map(Turn::await_at);
    if let Some(image) = stored(path) {
        return Ok(image);
    }
    let image = make()?;
    if let Err(cause) = replace(path, &sealed(&image), 0o600) {
        log::warn(format_args!("cannot keep kernels in {}: {cause}; set OXCCL_CACHE_DIR", folder.display()));
    }
    Ok(image)
}

/// A file of the cache: a checksum, and the image.
pub fn sealed(image: &[u8]) -> Vec<u8> {
    [blake3::hash(image).as_bytes(), image].concat()
}

/// The image in the file at `path`, if that is whole.
pub fn stored(path: &Path) -> Option<Vec<u8>> {
    let bytes = read_file(path, MAX_BYTES).ok()?;
    let (checksum, image) = bytes.split_first_chunk::<32>()?;
    (blake3::hash(image) == *checksum).then(|| image.to_vec())
}

/// A lock on the cache's folder.
struct Turn(File);

impl Turn {
    /// The holder may be stopped, or be the forked child of a process that has died. After this it is passed over.
    const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 180 });

    fn await_at(folder: File) -> Self {
        let start = Instant::now();
        while matches!(folder.try_lock(), Err(TryLockError::WouldBlock)) {
            if start.elapsed() >= Self::PATIENCE {
                log::warn(format_args!(
                    "another process keeps the cache of kernels locked, so this one compiles its own"
                ));
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Self(folder)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing is not enough if a child has been forked meanwhile.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_used_only_while_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels.bin");
        assert_eq!(cached(&path, || Ok(vec![1, 2])), Ok(vec![1, 2]));
        assert_eq!(cached(&path, || Ok(vec![3])), Ok(vec![1, 2]));
        let stored = fs::read(&path).unwrap();
        fs::write(&path, &stored[..stored.len() - 1]).unwrap();
        assert_eq!(cached(&path, || Ok(vec![4])), Ok(vec![4]));
        assert_eq!(cached(&path.join("below a file"), || Ok(vec![5])), Ok(vec![5]));
    }

    #[test]
    fn a_huge_file_or_a_pipe_in_the_cache_is_replaced_unread() {
        let folder = tempfile::tempdir().unwrap();
        let (huge, pipe) = (folder.path().join("huge"), folder.path().join("pipe"));
        File::create(&huge).unwrap().set_len(1 << 40).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
        for path in [huge, pipe] {
            assert_eq!((cached(&path, || Ok(vec![1])), stored(&path)), (Ok(vec![1]), Some(vec![1])));
        }
    }

    #[test]
    fn a_lock_that_is_never_released_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let _stuck = Turn::await_at(File::open(&folder).unwrap());
        assert_eq!(cached(&folder.path().join("kernels.bin"), || Ok(vec![1])), Ok(vec![1]));
    }
}
