//! Unique ids and the bootstrap: how the ranks of a communicator find each other.
//!
//! The id's secret names an abstract Unix socket, which leaves nothing in the file system. The first rank to come
//! listens on it and becomes the hub; the others connect. Making an id therefore opens nothing, and its maker need not
//! be a rank.

mod attempt;
mod contact;
mod dial;
mod greeting;
mod hub;
mod id;
mod interfaces;
mod link;
mod port;
mod proof;
mod session;
mod socket;
#[cfg(test)]
mod tests;
mod unshared;

pub use contact::{Contact, machine_identity};
pub use dial::dial;
pub use hub::Door;
pub use id::UniqueId;
pub use port::Port;
pub use session::{Session, Watch};
pub use socket::{CLOSED, SILENT, Socket};
