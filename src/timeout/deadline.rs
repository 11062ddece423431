//! The timeout, the warning and the polling of one wait.

use std::thread;
use std::time::{Duration, Instant};

use super::POLL_INTERVAL;
use super::error_state::ErrorState;
use crate::error::{Error, Result, get_ordering_advice, join_truncated};

/// The operation name of everything that happens while a communicator is created.
pub(crate) const START_UP: &str = "start-up";

/// One wait for other ranks.
pub(crate) struct Deadline<'a> {
    error_state: &'a ErrorState,
    operation_name: &'a str,
    start_time: Instant,
    timeout: Duration,
    has_warned: bool,
}

impl<'a> Deadline<'a> {
    /// Starts a wait with the communicator's timeout.
    pub fn start(error_state: &'a ErrorState, operation_name: &'a str) -> Self {
        Self {
            error_state,
            operation_name,
            start_time: Instant::now(),
            timeout: error_state.settings.timeout,
            has_warned: false,
        }
    }

    /// Shortens the timeout to `max_timeout`.
    pub fn at_most(mut self, max_timeout: Duration) -> Self {
        self.timeout = self.timeout.min(max_timeout);
        self
    }

    pub fn elapsed(&self) -> Duration {
        self.start_time.elapsed()
    }

    /// For a wait that ends at once: a long call made of such waits must still be interruptible.
    pub fn check_interrupt(&self) -> Result<()> {
        self.error_state.check_interrupt(self.start_time)
    }

    /// Fails after a failure, an interrupt or the timeout. `list_missing_ranks` returns the ranks
    /// that are waited for, if they are known.
    pub fn check(&mut self, list_missing_ranks: impl Fn() -> Vec<usize>) -> Result<()> {
        let now = Instant::now();
        self.error_state.check_interrupt(now)?;
        let elapsed = now - self.start_time;
        if elapsed >= self.timeout {
            return Err(self.build_timeout_error(&list_missing_ranks()));
        }
        if elapsed >= self.error_state.settings.warn_after && !self.has_warned {
            self.has_warned = true;
            let description = self.describe(&list_missing_ranks());
            log::warn!(
                "{description}; the timeout is {} s",
                self.timeout.as_secs_f64()
            );
        }
        Ok(())
    }

    /// The error for a disconnected peer. Close to the deadline, that peer has most likely just timed
    /// out on the same wait, so this is a timeout too.
    pub fn build_peer_error(
        &self,
        peer: Option<usize>,
        reason: &str,
        missing_ranks: &[usize],
    ) -> Error {
        if self.elapsed() >= self.timeout.mul_f64(0.9) {
            return self.build_timeout_error(missing_ranks);
        }
        let peer = peer.map_or("a peer".into(), |peer| format!("rank {peer}"));
        Error::Peer(format!(
            "rank {} lost {peer} during {}: {reason}. Look for the first error in that rank's output",
            self.error_state.rank, self.operation_name
        ))
    }

    fn build_timeout_error(&self, missing_ranks: &[usize]) -> Error {
        Error::Timeout(format!(
            "timed out: {}. {}, or raise the timeout",
            self.describe(missing_ranks),
            get_ordering_advice(self.operation_name)
        ))
    }

    fn describe(&self, missing_ranks: &[usize]) -> String {
        let awaited = match missing_ranks {
            [] if self.operation_name == START_UP => "other ranks".into(),
            [] => "its GPU or for other ranks".into(),
            [rank] => format!("rank {rank}"),
            ranks => format!("ranks {}", join_truncated(ranks)),
        };
        format!(
            "rank {} has waited {:.1} s in {} for {awaited}",
            self.error_state.rank,
            self.elapsed().as_secs_f64(),
            self.operation_name
        )
    }

    /// Runs `call`, which may block indefinitely, on a new thread. That thread is detached if the
    /// wait ends first.
    pub fn run_blocking<T: Send + 'static>(
        mut self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let thread = thread::spawn(call);
        while !thread.is_finished() {
            self.check(Vec::new)?;
            thread::sleep(Duration::from_micros(200));
        }
        let panic_error = |_| Error::Backend(format!("{} panicked", self.operation_name));
        thread.join().map_err(panic_error)
    }
}

/// How a waiting thread learns that its wait is over.
#[derive(Clone, Copy)]
pub(crate) enum Wakeup {
    Polling,
    /// Another thread unparks it.
    Unpark,
}

/// Spins, yields or sleeps, as suits a wait that has lasted for `elapsed`.
pub(crate) fn back_off(elapsed: Duration, wakeup: Wakeup) {
    match (elapsed.as_micros(), wakeup) {
        (..5, _) => std::hint::spin_loop(),
        (..100, _) | (..2_000, Wakeup::Polling) => thread::yield_now(),
        (_, Wakeup::Unpark) => thread::park_timeout(POLL_INTERVAL),
        (..1_000_000, Wakeup::Polling) => thread::park_timeout(Duration::from_micros(20)),
        (_, Wakeup::Polling) => thread::park_timeout(Duration::from_millis(1)),
    }
}
