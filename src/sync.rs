//! Locking and thread creation.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::error::{Error, Result};

/// Locks `mutex` even if it is poisoned: a panic is recorded as the communicator's failure, and
/// closing must still work.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `spawn` with the builder of a thread named `halfwire`.
pub(crate) fn spawn_thread<H>(spawn: impl FnOnce(thread::Builder) -> io::Result<H>) -> Result<H> {
    spawn(thread::Builder::new().name("halfwire".into()))
        .map_err(|error| Error::Backend(format!("cannot start a thread: {error}")))
}
