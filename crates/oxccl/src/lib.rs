//! Collective communication on CPUs and GPUs: fast, reproducible, and never silently stuck.
