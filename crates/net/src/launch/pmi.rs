//! Passing text from rank 0 to all through Hydra, which speaks version 1 of PMI: lines of `key=value` words.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

/// Far more than a reply with an id in it.
const MAX_LINE_BYTES: u64 = 4096;

/// Every rank calls it once, and rank 0 has the text.
pub fn broadcast(ours: Option<String>) -> Result<String, String> {
    // SAFETY: it only looks a name up.
    if !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"MPI_Init".as_ptr()) }.is_null() {
        return Err("its connection serves once, and this program's MPI library needs it".into());
    }
    let fd = std::env::var("PMI_FD").ok().and_then(|fd| fd.parse().ok()).ok_or("PMI_FD is not set")?;
    let launcher = connection(fd).map_err(|cause| format!("PMI_FD={fd}: {cause}"))?;
    converse(BufReader::new(&launcher), &launcher, ours).map_err(|cause| format!("PMI_FD={fd}: {cause}"))
}

pub fn converse(mut replies: impl BufRead, mut requests: impl Write, ours: Option<String>) -> Result<String, String> {
    let mut ask = |request: &str, key: &str| {
        let mut reply = String::new();
        let sent = requests.write_all(format!("cmd={request}\n").as_bytes());
        sent.and_then(|()| (&mut replies).take(MAX_LINE_BYTES).read_line(&mut reply)).map_err(|it| it.to_string())?;
        if reply.len() as u64 == MAX_LINE_BYTES && !reply.ends_with('\n') {
            return Err(format!("it sent a line of more than {MAX_LINE_BYTES} bytes"));
        }
        let field = |key| reply.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        let value = field(key).filter(|_| field("rc").is_none_or(|code| code == "0")).map(str::to_owned);
        value.ok_or_else(|| format!("it answered {:?} to `{}`", reply.trim(), request.split(' ').next().unwrap_or("")))
    };
    ask("init pmi_version=1 pmi_subversion=1", "cmd")?;
    let place = format!("kvsname={} key=oxccl-id", ask("get_my_kvsname", "kvsname")?);
    if let Some(text) = ours {
        ask(&format!("put {place} value={text}"), "cmd")?;
    }
    ask("barrier_in", "cmd")?;
    let text = ask(&format!("get {place}"), "value")?;
    // Or else it takes this process's exit for a crash.
    ask("finalize", "cmd").map(|_| text)
}

/// A copy of the launcher's socket.
pub fn connection(fd: RawFd) -> std::io::Result<UnixStream> {
    if fd < 0 {
        return Err(rustix::io::Errno::BADF.into());
    }
    // SAFETY: it is borrowed only to be copied, which fails if it is not open.
    let socket = UnixStream::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?);
    socket.peer_addr().map(|_| socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_reply_is_refused() {
        let error = converse(BufReader::new(std::io::repeat(b'a')), std::io::sink(), None).unwrap_err();
        assert!(error.contains("more than 4096 bytes"), "{error}");
    }
}
