//! Reading a file that a setting names, which may be anything.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

/// All of the file, if it has at most `limit` bytes. It never waits for a writer.
pub fn read_file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, format!("it has more than {limit} bytes"));
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    if metadata.file_type().is_fifo() {
        return Err(io::Error::other("it is a pipe, and each rank must read it"));
    }
    if metadata.is_file() && metadata.len() > limit as u64 {
        return Err(too_large());
    }
    // A device states no length.
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit { Err(too_large()) } else { Ok(bytes) }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    #[test]
    fn what_is_too_large_or_endless_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let (file, pipe) = (folder.path().join("file"), folder.path().join("pipe"));
        std::fs::write(&file, "four").unwrap();
        mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
        assert_eq!(read_file(&file, 4).unwrap(), b"four");
        for (path, why) in [(&*file, "more than 3 bytes"), ("/dev/zero".as_ref(), "more than 3"), (&pipe, "a pipe")] {
            assert!(read_file(path, 3).unwrap_err().to_string().contains(why), "{path:?}");
        }
    }
}
