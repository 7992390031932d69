//! What the ranks of one host share: memory, liveness and waits.
