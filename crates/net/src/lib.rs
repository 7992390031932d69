//! Unique ids, the bootstrap, and proven connections: how the ranks of a communicator find each other.
//!
//! In each network namespace the first rank to come is the *hub*, which the others find under a name that the id's
//! secret gives. Hubs find each other through a *matchmaker*, a thread of the id's maker, so ranks in one namespace
//! need no maker. All ranks then form one tree, over which a [`Session`] makes its exchanges.
//!
//! Every connection, then and later, is made by [`dial`] to a [`Port`], and starts with both ends proving a key.

mod attempt;
mod children;
mod contact;
mod dial;
mod door;
mod endpoint;
mod enquiry;
mod excuse;
mod foreign;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod greeting;
mod id;
mod interfaces;
mod launch;
mod link;
mod listeners;
mod matchmaker;
mod message;
mod port;
mod proof;
mod session;
mod socket;
#[cfg(test)]
mod tests;
mod tree;
mod unshared;
mod uplink;
mod wait;

pub use contact::{Contact, digest, machine_identity};
pub use dial::{dial, dial_counting};
pub use door::Door;
pub use enquiry::Enquiry;
pub use excuse::excuse;
pub use id::UniqueId;
pub use interfaces::announced;
pub use launch::Launch;
pub use port::Port;
pub use session::Session;
pub use socket::Socket;
pub use wait::Watch;
