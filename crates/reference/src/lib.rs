//! The numerics of oxccl in plain scalar code, to check results against.
