//! A simulated GPU for tests.
