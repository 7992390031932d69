//! Unique ids and the bootstrap: how the ranks of a communicator find each other.
//!
//! The id's secret names an abstract Unix socket, which leaves nothing in the file system. The first rank to come
//! listens on it and becomes the hub; the others connect. Making an id therefore opens nothing, and its maker need not
//! be a rank.

mod greeting;
mod hub;
mod id;
mod link;
mod session;

pub use hub::Door;
pub use id::UniqueId;
pub use session::{Session, Watch};
