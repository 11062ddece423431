//! Transports move bytes between the host memories of ranks, and know no formats.
//!
//! A trainer implements [`Transport`] to bring its own.

pub(crate) mod endpoint;
pub(crate) mod mpi;
pub(crate) mod nccl;
pub(crate) mod request;
pub(crate) mod threads;

#[doc(hidden)]
pub use self::mpi::{LoadedMpi, exit::leave_mpi_job};
pub use self::request::{CONTROL_TAG, FIRST_UNUSED_TAG, Incoming, Outgoing, Pending, Transfer};
use crate::error::Result;

/// Moves messages between the host memories of ranks.
///
/// halfwire does all waiting, and so sets the deadlines. No method may wait for another rank.
pub trait Transport: Send + 'static {
    /// A short lower-case name, such as `mpi`.
    fn name(&self) -> &str;

    /// Identifies the built-in transports that other layers treat specially.
    #[doc(hidden)]
    fn kind(&self) -> TransportKind {
        TransportKind::Other
    }

    /// This rank's number.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// What halfwire may assume of the transport.
    fn traits(&self) -> Traits {
        Traits::default()
    }

    /// Starts a group of messages. Each is to be finished or failed when it ends, from any thread.
    ///
    /// Messages with the same peer and tag match in the order in which they were posted. None is
    /// empty or to oneself, and some receives are never matched.
    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> Result<()>;

    /// Makes progress, for a transport that is [`polled`](Traits::polled).
    fn poll(&mut self) -> Result<()> {
        Ok(())
    }

    /// The last call. Messages may be unfinished, and the memory of those stays valid for as long
    /// as their [`Transfer`]s live.
    fn close(&mut self, _has_failed: bool) {}
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportKind {
    Mpi,
    Nccl,
    Other,
}

impl TransportKind {
    /// Called when a communicator's failure is reported to the program.
    pub(crate) fn notify_failure_reported(self) {
        if self == Self::Mpi {
            mpi::exit::notify_failure_reported();
        }
    }
}

/// The properties of a [`Transport`]. The defaults assume least.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// The size of message that moves best. It must be the same on all ranks.
    pub message_bytes: usize,
    /// Messages move only during [`Transport::poll`].
    pub polled: bool,
    /// The transport may be used from other threads than the one that made the communicator. If
    /// not, asynchronous operations on it finish before they return.
    pub any_thread: bool,
    /// A message may be shorter than the buffer that receives it. This saves small calls a round.
    pub short_messages: bool,
    /// The transport fails messages to and from a rank that has closed. If not, a closing rank
    /// posts a shutdown notice that it does not wait for.
    pub notices_exits: bool,
    /// A message that is stuck holds up none with another peer or tag. If not, a rank that has left
    /// may be noticed only at the timeout, and asynchronous operations finish before they return.
    pub independent: bool,
}

impl Default for Traits {
    fn default() -> Self {
        Self {
            message_bytes: 1 << 20,
            polled: true,
            any_thread: true,
            short_messages: false,
            notices_exits: false,
            independent: true,
        }
    }
}
