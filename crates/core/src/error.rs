//! The one error type.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of any oxccl call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong. Nothing happened, and the communicator is still usable.
    InvalidArgument,
    /// A setting is wrong, or the call makes no sense here.
    InvalidUsage,
    /// This version cannot do what was asked.
    Unsupported,
    /// Ranks made calls that do not agree.
    Mismatch,
    /// A rank that the call needs has ended, left or failed.
    Remote,
    /// A live rank was later than the timeout allows.
    Timeout,
    /// This rank aborted the communicator.
    Aborted,
    /// The operating system refused something.
    System,
    /// The GPU driver or the kernel compiler refused something.
    Device,
    /// A bug in oxccl.
    Internal,
    /// This rank revoked the communicator.
    Revoked,
}

/// Why a connection could not be made, or has ended.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    /// The other end has ended it.
    Closed,
    /// The host is there, and the listener is not.
    Refused,
    /// The host has stopped answering.
    Silent,
    /// No address leads there.
    Unreachable,
}

/// What went wrong, in words that name the rank, the call and the argument.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// It is about a connection of this process, and so does not travel.
    #[serde(skip)]
    breach: Option<Breach>,
}

impl Error {
    /// An error of `kind` that reads `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), breach: None }))
    }

    /// The same, as the error of a connection.
    #[doc(hidden)]
    #[must_use]
    pub fn with_breach(mut self, breach: Breach) -> Self {
        self.0.breach = Some(breach);
        self
    }

    /// What became of the connection, if it is the error of one.
    #[doc(hidden)]
    pub fn breach(&self) -> Option<Breach> {
        self.0.breach
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The whole message.
    pub fn message(&self) -> &str {
        &self.0.message
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.message())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`]: `error!(InvalidArgument, "root {root} is out of range")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) };
}

/// Returns early with an [`Error`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error!($($error)+));
        }
    };
}

/// "rank 1, rank 4": each is spelled out, so that a search of the logs for one rank finds it.
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    ranks.into_iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ")
}

/// "which has failed: ...", for a rank with this `cause`. Of a chain of such quotations only the last is kept, with the
/// rank that it is about.
pub fn quote_failure(cause: &str) -> String {
    const WORDS: &str = "which has failed: ";
    let first = cause.rfind(WORDS).and_then(|words| cause[..words].rfind("rank "));
    first.map_or_else(|| format!("{WORDS}{cause}"), |first| format!("which gave up on {}", &cause[first..]))
}

/// For `map_err`: the operating system refused to let us do `action`.
pub fn refused<E: Into<io::Error>>(action: &str) -> impl Fn(E) -> Error {
    move |cause| {
        let cause: io::Error = cause.into();
        error!(System, "cannot {action}: {cause}{}", crate::limits::remedy(&cause))
    }
}
