//! A communicator's first failure.

use std::cell::Cell;
use std::sync::OnceLock;
use std::time::Instant;

use super::{POLL_INTERVAL, WaitSettings};
use crate::error::{Error, Result};

thread_local! {
    /// When this thread next checks for an interrupt. `None` on halfwire's own threads.
    static NEXT_INTERRUPT_CHECK: Cell<Option<Instant>> = Cell::new(Some(Instant::now()));
}

/// Makes the current thread, which is one of halfwire's own, ignore the interrupt function.
pub(crate) fn ignore_interrupts() {
    NEXT_INTERRUPT_CHECK.set(None);
}

/// Whether a communicator has failed. Every wait polls it, so recording an error ends them all.
pub(crate) struct ErrorState {
    pub rank: usize,
    pub settings: WaitSettings,
    first_error: OnceLock<Error>,
    /// The same failure with details that were fetched later.
    detailed_error: OnceLock<Error>,
}

impl ErrorState {
    pub fn new(rank: usize, settings: WaitSettings) -> Self {
        Self {
            rank,
            settings,
            first_error: OnceLock::new(),
            detailed_error: OnceLock::new(),
        }
    }

    /// A state with no error and no interrupt function, for short waits after a failure.
    pub fn without_error(&self) -> Self {
        Self::new(
            self.rank,
            WaitSettings {
                interrupt: None,
                ..self.settings
            },
        )
    }

    /// Records `error` unless there is an earlier one, and returns the first.
    pub fn record(&self, error: Error) -> Error {
        let first_error = self.first_error.get_or_init(|| error);
        self.detailed_error.get().unwrap_or(first_error).clone()
    }

    /// Reports `error` in place of the first error from now on.
    pub fn add_details(&self, error: Error) {
        let _ = self.detailed_error.set(error);
    }

    pub fn has_failed_with(&self, error: &Error) -> bool {
        [self.first_error.get(), self.detailed_error.get()].contains(&Some(error))
    }

    /// Returns the recorded error, if there is one.
    pub fn check(&self) -> Result<()> {
        let error = self.detailed_error.get().or(self.first_error.get());
        error.cloned().map_or(Ok(()), Err)
    }

    /// As [`check`](Self::check), after recording a pending interrupt as an error.
    pub fn check_interrupt(&self, now: Instant) -> Result<()> {
        if let Some(is_interrupted) = self.settings.interrupt
            && NEXT_INTERRUPT_CHECK.get().is_some_and(|next| now >= next)
        {
            NEXT_INTERRUPT_CHECK.set(Some(now + POLL_INTERVAL));
            // A panic must not unwind out of a wait whose tensors are still in use.
            if std::panic::catch_unwind(is_interrupted).unwrap_or(true) {
                self.record(Error::Aborted(format!(
                    "rank {} was interrupted",
                    self.rank
                )));
            }
        }
        self.check()
    }
}
