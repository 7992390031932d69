//! Collectives on host memory, through shared memory.
