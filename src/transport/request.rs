//! The messages that a transport is given, and the batch that tracks their completion.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::{fmt, slice};

use crate::buffer::Message;

/// The tag of headers and of the other small messages by which ranks agree.
#[doc(hidden)]
pub const CONTROL_TAG: u8 = 0;
pub(crate) const DATA_TAG: u8 = 1;
pub(crate) const SHUTDOWN_TAG: u8 = 2;
/// The first tag that a communicator never sends.
#[doc(hidden)]
pub const FIRST_UNUSED_TAG: u8 = 3;

/// Keeps the memory of a batch's messages allocated.
pub(crate) type MemoryOwner = Arc<dyn Send + Sync>;

/// A peer whose messages will never arrive.
#[derive(Clone)]
pub(crate) struct Disconnect {
    pub peer: usize,
    pub reason: String,
}

struct Request {
    peer: usize,
    is_complete: AtomicBool,
}

/// The messages of one post.
pub(crate) struct RequestBatch {
    /// The sends, and then the receives.
    requests: Vec<Request>,
    send_count: usize,
    pending_count: AtomicUsize,
    /// From the first message that failed.
    pub failure: OnceLock<Disconnect>,
    /// The thread that posted the batch, which is unparked when it completes or fails.
    waiter: Thread,
    _memory_owner: MemoryOwner,
}

impl RequestBatch {
    /// Returns the batch, and the transfers to give to the transport.
    ///
    /// # Safety
    ///
    /// The messages must lie in host memory that `memory_owner` keeps allocated. Until the batch is
    /// complete nothing else may write to them, nor read those that are received.
    pub(super) unsafe fn new(
        tag: u8,
        memory_owner: MemoryOwner,
        sends: &[Message],
        receives: &[Message],
    ) -> (Arc<Self>, Vec<Outgoing>, Vec<Incoming>) {
        let to_request = |message: &Message| Request {
            peer: message.peer,
            is_complete: AtomicBool::new(false),
        };
        let batch = Arc::new(Self {
            requests: sends.iter().chain(receives).map(to_request).collect(),
            send_count: sends.len(),
            pending_count: (sends.len() + receives.len()).into(),
            failure: OnceLock::new(),
            waiter: thread::current(),
            _memory_owner: memory_owner,
        });
        let outgoing = batch.create_transfers(tag, sends, 0);
        let incoming = batch.create_transfers(tag, receives, sends.len());
        (batch, outgoing, incoming)
    }

    fn create_transfers<const INCOMING: bool>(
        self: &Arc<Self>,
        tag: u8,
        messages: &[Message],
        first_index: usize,
    ) -> Vec<Transfer<INCOMING>> {
        let to_transfer = |(&message, index)| Transfer {
            batch: self.clone(),
            index,
            message,
            tag,
        };
        messages
            .iter()
            .zip(first_index..)
            .map(to_transfer)
            .collect()
    }

    pub fn is_complete(&self) -> bool {
        self.pending_count.load(Acquire) == 0
    }

    pub fn has_received(&self, receive_index: usize) -> bool {
        self.requests[self.send_count + receive_index]
            .is_complete
            .load(Acquire)
    }

    /// The peers with incomplete messages in any of `batches`, in order.
    pub fn list_missing_peers<'a>(batches: impl IntoIterator<Item = &'a Self>) -> Vec<usize> {
        let requests = batches.into_iter().flat_map(|batch| &batch.requests);
        let pending = requests.filter(|request| !request.is_complete.load(Acquire));
        let mut peers: Vec<_> = pending.map(|request| request.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}

/// One posted message, which dereferences to its bytes. Dropping it unfinished fails it.
pub struct Transfer<const INCOMING: bool> {
    batch: Arc<RequestBatch>,
    index: usize,
    message: Message,
    tag: u8,
}

/// Bytes to send.
pub type Outgoing = Transfer<false>;

/// A buffer to receive into.
pub type Incoming = Transfer<true>;

impl<const INCOMING: bool> Transfer<INCOMING> {
    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.message.peer
    }

    /// 0 for control messages, 1 for data, and 2 for shutdown notices.
    pub fn tag(&self) -> u8 {
        self.tag
    }

    /// Reports that the bytes have been sent, or have arrived.
    pub fn finish(self) {
        self.batch.requests[self.index]
            .is_complete
            .store(true, Release);
        if self.batch.pending_count.fetch_sub(1, AcqRel) == 1 {
            self.batch.waiter.unpark();
        }
    }

    /// Reports that the message cannot be transferred.
    pub fn fail(self, reason: impl fmt::Display) {
        self.record_failure(reason);
    }

    fn record_failure(&self, reason: impl fmt::Display) {
        self.batch.failure.get_or_init(|| Disconnect {
            peer: self.peer(),
            reason: reason.to_string(),
        });
    }
}

impl<const INCOMING: bool> Drop for Transfer<INCOMING> {
    fn drop(&mut self) {
        if !self.batch.requests[self.index].is_complete.load(Acquire) {
            self.record_failure("it has exited, failed or closed its communicator");
            self.batch.waiter.unpark();
        }
    }
}

impl<const INCOMING: bool> Deref for Transfer<INCOMING> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let buffer = self.message.buffer;
        // SAFETY: `self.batch` keeps `buffer` allocated. It is not complete while `self` exists, so
        // nothing else writes to `buffer`.
        unsafe { slice::from_raw_parts(buffer.address() as _, buffer.len()) }
    }
}

impl DerefMut for Incoming {
    fn deref_mut(&mut self) -> &mut [u8] {
        let buffer = self.message.buffer;
        // SAFETY: `self.batch` keeps `buffer` allocated. It is not complete while `self` exists, so
        // nothing else reads or writes a receive buffer.
        unsafe { slice::from_raw_parts_mut(buffer.address() as _, buffer.len()) }
    }
}

/// A message of either direction, for transports that keep both in one collection.
#[doc(hidden)]
pub enum Pending {
    Send(Outgoing),
    Receive(Incoming),
}

impl Pending {
    /// Finishes the message, or fails it.
    pub fn complete(self, result: Result<(), String>) {
        match (self, result) {
            (Self::Send(send), Ok(())) => send.finish(),
            (Self::Receive(receive), Ok(())) => receive.finish(),
            (Self::Send(send), Err(reason)) => send.fail(reason),
            (Self::Receive(receive), Err(reason)) => receive.fail(reason),
        }
    }
}
