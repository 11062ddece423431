//! Tests through the public interface, on thread ranks and on real processes.

mod accuracy;
mod common;
mod faults;
mod processes;
mod suite;
