//! Tests on made-up sysfs trees, files and an NVML of our own.

mod drivers;
mod files;
mod nearest;
mod support;
mod survey;
