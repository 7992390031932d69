//! NCCL's topology files.
//!
//! ```text
//! system > cpu > pci > pci ... > gpu > nvlink or xgmi
//!                              > nic > net
//!              > nic > net
//! ```
//!
//! Most files are partial: they place devices by bus id, and leave the rest to be found.

mod element;
mod read;
mod write;
