//! Unique ids and the bootstrap.
