//! Every duration of the failure path, and the deadline of every wait.

pub(crate) mod deadline;
pub(crate) mod error_state;

use std::time::Duration;

/// How long any one wait for other ranks may last, unless the user sets another timeout.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a wait lasts before it logs a warning, unless the user sets another duration.
pub const DEFAULT_WARN_AFTER: Duration = Duration::from_secs(60);

/// The longest time for which a waiting thread does not check for a failure or an interrupt.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How often the watchdog polls a call on NCCL.
pub(crate) const WATCHDOG_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How often a stalled NCCL collective probes the host transport for a peer in another call.
pub(crate) const HEADER_PROBE_INTERVAL: Duration = Duration::from_millis(10);

/// The age at which an NCCL collective counts as stalled.
pub(crate) const STALL_THRESHOLD: Duration = Duration::from_millis(200);

/// How long a failing rank waits between its shutdown notice and `ncclCommAbort`. Its neighbours
/// see the abort as a lost connection or as stale bytes, and neither names the rank.
pub(crate) const ABORT_DELAY: Duration = Duration::from_millis(250);

/// How long `ncclCommAbort` waits for another thread to return from NCCL. A thread that does not
/// is blocked there, and only the abort unblocks it.
pub(crate) const NCCL_CALL_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// How long closing waits for `ncclCommDestroy` or `ncclCommAbort`.
pub(crate) const NCCL_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long the last host messages of a rank that has exited may take to arrive.
pub(crate) const HOST_EXIT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// How long a call on NCCL may run on after a peer has finished it and exited.
pub(crate) const NCCL_EXIT_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// How long the end of a failed MPI job waits for a rank that has not reported the failure.
pub(crate) const MPI_EXIT_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// How long building a mismatch error waits for one reply of a peer.
pub(crate) const MISMATCH_REPLY_TIMEOUT: Duration = Duration::from_millis(1500);

/// How long it waits for a peer to begin, which may first be answering other ranks.
pub(crate) const MISMATCH_QUEUE_TIMEOUT: Duration = Duration::from_secs(6);

/// How long the watchdog waits for the details of a mismatch before it reports one without them.
pub(crate) const MISMATCH_REPORT_TIMEOUT: Duration = Duration::from_millis(1800);

/// How often the ranks exchange their status while NCCL initializes.
pub(crate) const INIT_STATUS_INTERVAL: Duration = Duration::from_millis(200);

/// How long a rank whose NCCL failed to initialize waits for the status of peers that may be blocked.
pub(crate) const INIT_ERROR_TIMEOUT: Duration = Duration::from_secs(5);

/// The user's limits on a communicator's waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitSettings {
    pub timeout: Duration,
    pub warn_after: Duration,
    /// Returns whether a wait is to be interrupted.
    pub interrupt: Option<fn() -> bool>,
}

impl Default for WaitSettings {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            warn_after: DEFAULT_WARN_AFTER,
            interrupt: None,
        }
    }
}

const fn is_increasing(durations: &[Duration]) -> bool {
    match durations {
        [first, second, ..] => {
            first.as_nanos() < second.as_nanos() && is_increasing(durations.split_at(1).1)
        }
        _ => true,
    }
}

// A peer that waits on either transport reads a shutdown notice before the abort that follows it,
// and a stalled peer finds a mismatch before that abort.
const _: () = assert!(is_increasing(&[
    WATCHDOG_POLL_INTERVAL,
    HEADER_PROBE_INTERVAL,
    POLL_INTERVAL,
    STALL_THRESHOLD,
    ABORT_DELAY,
]));

// A peer that must first stall still replies in time, and the reply precedes the watchdog's error
// without details. That in turn precedes the error for a peer that has exited.
const _: () = assert!(is_increasing(&[
    STALL_THRESHOLD.saturating_add(HEADER_PROBE_INTERVAL),
    MISMATCH_REPLY_TIMEOUT,
    MISMATCH_REPORT_TIMEOUT,
    NCCL_EXIT_GRACE_PERIOD,
    MISMATCH_QUEUE_TIMEOUT,
]));

// Closing outlasts the delays before an abort, and an MPI job outlasts a peer's closing.
const _: () = assert!(is_increasing(&[
    ABORT_DELAY.saturating_add(NCCL_CALL_GRACE_PERIOD),
    HOST_EXIT_GRACE_PERIOD,
    NCCL_SHUTDOWN_TIMEOUT,
    MPI_EXIT_GRACE_PERIOD,
]));

// By default, every specific error precedes the warning and the timeout.
const _: () = assert!(is_increasing(&[
    INIT_STATUS_INTERVAL,
    INIT_ERROR_TIMEOUT,
    MPI_EXIT_GRACE_PERIOD,
    DEFAULT_WARN_AFTER,
    DEFAULT_TIMEOUT,
]));
