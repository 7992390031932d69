//! The `NCCL_DEBUG*` settings. The numbers are NCCL's, since the parameter calls show them to C.

use super::stamp::StampFormat;
use crate::settings::syntax::{Bits, Choice, Syntax, Text};
use crate::settings::{Binary, Reader};

/// The part of the library that a line is about, for `NCCL_DEBUG_SUBSYS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subsystem {
    /// Making a communicator.
    Init = 0x1,
    /// Collectives.
    Coll = 0x2,
    /// Sends and receives.
    P2p = 0x4,
    /// Networks and connections.
    Net = 0x10,
    /// The machine's topology.
    Graph = 0x20,
    /// The choice of algorithm.
    Tuning = 0x40,
    /// Settings.
    Env = 0x80,
    /// Allocations.
    Alloc = 0x100,
    /// How ranks find each other.
    Bootstrap = 0x1000,
    /// Registered memory and windows.
    Reg = 0x2000,
    /// Ending a communicator.
    Destroy = 0x10000,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    None = 0,
    Version = 1,
    Warn = 2,
    Info = 3,
    Abort = 4,
    Trace = 5,
    Attn = 6,
}

impl Level {
    const QUIETEST_FIRST: [Self; 7] =
        [Self::None, Self::Version, Self::Warn, Self::Attn, Self::Info, Self::Abort, Self::Trace];

    const fn bit(self) -> u64 {
        1 << self as u32
    }

    fn and_quieter(self) -> u64 {
        Self::QUIETEST_FIRST
            .iter()
            .take_while(|&&level| level != self)
            .fold(self.bit(), |bits, level| bits | level.bit())
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    levels: u64,
    subsystems: u64,
    stamped_levels: u64,
    stamp_format: String,
    file: Option<String>,
}

impl Options {
    pub fn read(vars: &mut Reader) -> Self {
        let usual = Subsystem::Init as u64 | Subsystem::Env as u64 | Subsystem::Bootstrap as u64;
        let level = vars.or("NCCL_DEBUG", OneLevel, Level::None);
        Self {
            levels: level.and_quieter() | vars.or("NCCL_DEBUG_LEVELS", LEVELS, 0),
            subsystems: vars.or("NCCL_DEBUG_SUBSYS", SUBSYSTEMS, usual),
            stamped_levels: vars.or("NCCL_DEBUG_TIMESTAMP_LEVELS", LEVELS, Level::Warn.bit() | Level::Attn.bit()),
            stamp_format: vars.or("NCCL_DEBUG_TIMESTAMP_FORMAT", StampFormat, "[%F %T] ".into()),
            file: vars.optional("NCCL_DEBUG_FILE", Text),
        }
    }

    pub fn with_errors(self) -> Self {
        Self { levels: self.levels | Level::Warn.bit(), ..self }
    }

    pub fn prints(&self, level: Level) -> bool {
        self.levels & level.bit() != 0
    }

    /// The subsystems whose details are printed.
    pub(super) fn detailed(&self) -> u64 {
        if self.prints(Level::Info) { self.subsystems } else { 0 }
    }

    pub(super) fn stamp_format(&self, level: Level) -> &str {
        if self.stamped_levels & level.bit() != 0 { &self.stamp_format } else { "" }
    }

    /// As in NCCL, the version alone is not worth a file.
    pub(super) fn file(&self) -> Option<&str> {
        self.file.as_deref().filter(|_| self.levels & !Level::Version.and_quieter() != 0)
    }
}

struct OneLevel;

impl OneLevel {
    const NAMES: Choice<Level> = Choice(&[
        ("NONE", Level::None),
        ("VERSION", Level::Version),
        ("WARN", Level::Warn),
        ("ATTN", Level::Attn),
        ("INFO", Level::Info),
        ("ABORT", Level::Abort),
        ("TRACE", Level::Trace),
    ]);
    /// RCCL's level for errors, and words that job scripts use because NCCL passes over them.
    const OTHER_NAMES: Choice<Level> =
        Choice(&[("ERROR", Level::Warn), ("WARNING", Level::Warn), ("OFF", Level::None), ("0", Level::None)]);
}

impl Syntax for OneLevel {
    type Value = Level;

    fn parse(&self, text: &str) -> Option<Level> {
        Self::NAMES.parse(text).or(Self::OTHER_NAMES.parse(text))
    }

    fn expected(&self) -> String {
        Self::NAMES.expected()
    }

    fn show(&self, level: &Level) -> String {
        Self::NAMES.show(level)
    }

    fn binary(&self, level: Option<&Level>) -> Binary {
        Binary::Enum(level.map_or(0, |&level| level as i32))
    }
}

const LEVELS: Bits = Bits {
    words: Choice(&[
        ("NONE", 0),
        ("VERSION", Level::Version.bit()),
        ("WARN", Level::Warn.bit()),
        ("ATTN", Level::Attn.bit()),
        ("INFO", Level::Info.bit()),
        ("ABORT", Level::Abort.bit()),
        ("TRACE", Level::Trace.bit()),
        ("ALL", 0b111_1110),
    ]),
    binary: |bits| Binary::U32(bits as u32),
};

/// All of NCCL's are taken, though oxccl has nothing to say of some.
const SUBSYSTEMS: Bits = Bits {
    words: Choice(&[
        ("NONE", 0),
        ("INIT", Subsystem::Init as u64),
        ("COLL", Subsystem::Coll as u64),
        ("P2P", Subsystem::P2p as u64),
        ("SHM", 0x8),
        ("NET", 0x10),
        ("GRAPH", 0x20),
        ("TUNING", Subsystem::Tuning as u64),
        ("ENV", Subsystem::Env as u64),
        ("ALLOC", Subsystem::Alloc as u64),
        ("ALLOC_HOST", 0x20000),
        ("CALL", 0x200),
        ("PROXY", 0x400),
        ("NVLS", 0x800),
        ("BOOTSTRAP", Subsystem::Bootstrap as u64),
        ("REG", Subsystem::Reg as u64),
        ("PROFILE", 0x4000),
        ("RAS", 0x8000),
        ("DESTROY", Subsystem::Destroy as u64),
        ("DIAG", 0x40000),
        // RCCL's.
        ("VERBS", 0x80000),
        ("ALL", u64::MAX),
    ]),
    binary: Binary::U64,
};
