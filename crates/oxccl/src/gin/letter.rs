//! What GIN's proxies send each other: a header, and a piece of a put or of the answer to a get.

use bytemuck::{Pod, Zeroable};
use oxccl_core::{Result, ensure, error};
use oxccl_gpu::gin::{Addition, Depot, Descriptor, Needs};

use super::atlas::{Atlas, Serial, Span};

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u32,
    /// Those of a [`Descriptor`] that are about its signal. Only a put's last piece has any.
    pub flags: u32,
    pub window: Serial,
    /// 0 for one of the numbered signals.
    pub signal_window: Serial,
    pub offset: u64,
    pub bytes: u64,
    /// Its offset or its number.
    pub signal: u64,
    pub amount: u64,
}

impl Header {
    pub const PUT: u32 = 0;
    pub const GET: u32 = 1;
    /// It names no place: the asker knows where its oldest get goes.
    pub const ANSWER: u32 = 2;
    /// What a letter has room for besides its piece.
    pub const ROOM: usize = 64;

    pub fn span(&self) -> Span {
        Span { window: self.window, offset: self.offset, bytes: self.bytes }
    }

    pub fn with_span(self, Span { window, offset, bytes }: Span) -> Self {
        Self { window, offset, bytes, ..self }
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & u32::from(flag) != 0
    }
}

const _: () = assert!(size_of::<Header>() <= Header::ROOM);

/// What a signal must follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strength {
    Weak,
    Strong,
    Barrier,
}

#[derive(Clone, Copy, Debug)]
pub struct Signal {
    pub addition: Addition,
    pub strength: Strength,
    /// The window that holds it, if one does.
    pub window: Option<Serial>,
}

/// A letter that has been checked.
#[derive(Debug)]
pub enum Letter<'a> {
    /// What is meant for a window that has been deregistered is left out.
    Put {
        piece: Option<(u64, &'a [u8])>,
        signal: Option<Signal>,
    },
    Get(Span),
    Answer(&'a [u8]),
}

/// What the letters to one rank may name.
pub struct Grounds<'a> {
    pub rank: usize,
    pub atlas: &'a Atlas,
    pub needs: Needs,
    /// The address of the first signal.
    pub signals: u64,
}

impl Grounds<'_> {
    /// An error says what is wrong with the letter.
    pub fn read<'a>(&self, letter: &'a [u8]) -> Result<Letter<'a>> {
        let parts = letter.split_at_checked(size_of::<Header>());
        let (header, piece) = parts.ok_or_else(|| error!(Remote, "it has only {} bytes", letter.len()))?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let expected = if header.kind == Header::GET { 0 } else { header.bytes };
        let is_whole = piece.len() as u64 == expected && piece.len() <= Depot::PIECE_BYTES;
        ensure!(is_whole, Remote, "it has a piece of {} bytes, and says {expected}", piece.len());
        match header.kind {
            Header::PUT => {
                let address = if piece.is_empty() { None } else { self.atlas.address(self.rank, header.span())? };
                Ok(Letter::Put { piece: address.map(|address| (address, piece)), signal: self.signal(&header)? })
            }
            Header::GET => self.atlas.address(self.rank, header.span()).map(|_| Letter::Get(header.span())),
            Header::ANSWER => Ok(Letter::Answer(piece)),
            kind => Err(error!(Remote, "it is of the unknown kind {kind}")),
        }
    }

    fn signal(&self, header: &Header) -> Result<Option<Signal>> {
        let Header { signal_window: window, signal, amount, .. } = *header;
        let address = match window {
            _ if !header.has(Descriptor::SIGNALS) => None,
            0 if signal < self.needs.all_signals() as u64 => Some(self.signals + 8 * signal),
            0 => return Err(error!(Remote, "it names signal {signal} of {}", self.needs.all_signals())),
            _ => self.atlas.address(self.rank, Span { window, offset: signal, bytes: 8 })?,
        };
        ensure!(address.is_none_or(|it| it % 8 == 0), Remote, "its signal at offset {signal} is not aligned");
        let strength = match (header.has(Descriptor::BARRIER), header.has(Descriptor::STRONG)) {
            (true, _) => Strength::Barrier,
            (false, true) => Strength::Strong,
            (false, false) => Strength::Weak,
        };
        let window = (window != 0).then_some(window);
        Ok(address.map(|address| Signal { addition: Addition { address, amount }, strength, window }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: u64 = 0x1000;
    const SIGNALS: u64 = 0x8000;

    /// Rank 1 has 64 bytes of window #2, and six signals. Window #1 has been deregistered.
    fn read(header: Header, piece: usize) -> Result<String> {
        let mut atlas = Atlas::default();
        atlas.add(1, 0x100, vec![256, 256]);
        atlas.remove(1);
        atlas.add(2, WINDOW as usize, vec![256, 64]);
        let needs = Needs { contexts: 2, signals: 3, counters: 1 };
        let letter = [bytemuck::bytes_of(&header), &vec![7; piece]].concat();
        Grounds { rank: 1, atlas: &atlas, needs, signals: SIGNALS }.read(&letter).map(|letter| match letter {
            Letter::Put { piece, signal } => {
                format!("{:x?} {:x?}", piece.map(|it| it.0), signal.map(|it| it.addition.address))
            }
            other => format!("{other:?}"),
        })
    }

    const PUT: Header =
        Header { kind: Header::PUT, flags: 1, window: 2, signal_window: 0, offset: 56, bytes: 8, signal: 5, amount: 1 };

    #[test]
    fn a_letter_reaches_the_last_byte_and_the_last_signal() {
        assert_eq!(read(PUT, 8).unwrap(), "Some(1038) Some(8028)");
        assert_eq!(read(Header { signal_window: 2, signal: 56, ..PUT }, 8).unwrap(), "Some(1038) Some(1038)");
    }

    #[test]
    fn a_put_to_a_deregistered_window_only_signals() {
        assert_eq!(read(Header { window: 1, ..PUT }, 8).unwrap(), "None Some(8028)");
    }

    #[test]
    fn a_letter_that_reaches_further_is_refused() {
        let long = Depot::PIECE_BYTES + 1;
        for (header, piece, complaint) in [
            (Header { offset: 57, ..PUT }, 8, "outside its window"),
            (Header { offset: u64::MAX - 3, ..PUT }, 8, "outside its window"),
            (Header { kind: Header::GET, bytes: u64::MAX, ..PUT }, 0, "outside its window"),
            (Header { signal_window: 2, signal: 64, ..PUT }, 8, "outside its window"),
            (Header { signal_window: 2, signal: 4, ..PUT }, 8, "not aligned"),
            (Header { window: 0, ..PUT }, 8, "window #0"),
            (Header { window: 3, ..PUT }, 8, "window #3"),
            (Header { signal: 6, ..PUT }, 8, "signal 6 of 6"),
            (Header { kind: 3, ..PUT }, 8, "unknown kind"),
            (PUT, 9, "piece of 9 bytes"),
            (Header { kind: Header::ANSWER, bytes: long as u64, ..PUT }, long, "piece of"),
        ] {
            assert!(read(header, piece).unwrap_err().message().contains(complaint), "{header:?}");
        }
    }
}
