//! Collectives, sends and puts among ranks that cannot all share memory.
//!
//! Each rank has a *mesh* of links to the peers that it has needed so far. A link is a control socket, which tells of
//! the peer's end, and a channel over shared memory, TCP, verbs or a plugin. A call drives the mesh on its own thread.
//! Between calls the *attendant* does, so that peers can connect, put and ask questions at any time.
//!
//! All memory here is the host's, except for a GPU's that the network has registered.

mod chunks;
mod cluster;
mod collective;
mod conduit;
mod directory;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod keys;
mod meeting;
mod mesh;
mod network;
mod notice;
mod one_sided;
mod post;
mod stream;
mod transfer;

pub use oxccl_plan::{MAX_RANKS, Policy};
pub use oxccl_transport::{Memory, Registration};

pub use crate::chunks::{CHUNK_BYTES, Chunks, InPlace};
pub use crate::cluster::{Candidate, Cluster};
pub use crate::collective::{PIECE_BYTES, Scope};
pub use crate::conduit::{Absence, Conduit};
pub use crate::directory::{Card, Directory, Route, Seat};
pub use crate::mesh::Parcel;
pub use crate::notice::{Enquiry, Reply};
pub use crate::post::{Address, Post, PostWait, Receipt};
