//! Posts messages to a [`Transport`], from the threads that may use it. Nothing here waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use super::request::{MemoryOwner, RequestBatch};
use super::{Traits, Transport};
use crate::buffer::{BufferRange, Message};
use crate::error::{Error, Result};
use crate::plan::topology::list_peers;

/// Small messages that own their memory: one to each of some peers, and one from each of others.
pub(crate) struct ByteExchange {
    pub batch: Arc<RequestBatch>,
    /// All that is sent, and then all that is received.
    bytes: Arc<[AtomicU8]>,
    send_bytes: usize,
    bytes_per_receive: usize,
}

impl ByteExchange {
    /// The message from source number `source_index`, once it has arrived.
    pub fn get_received(&self, source_index: usize) -> Option<impl Iterator<Item = u8>> {
        let start = self.send_bytes + source_index * self.bytes_per_receive;
        let bytes = self.bytes[start..][..self.bytes_per_receive].iter();
        self.batch
            .has_received(source_index)
            .then(|| bytes.map(|byte| byte.load(Relaxed)))
    }
}

pub(crate) struct Endpoint {
    /// `None` once closed.
    transport: Option<Box<dyn Transport>>,
    pub traits: Traits,
    pub rank: usize,
    pub size: usize,
    owner_thread: ThreadId,
}

impl Endpoint {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self {
            traits: transport.traits(),
            rank: transport.rank(),
            size: transport.size(),
            transport: Some(transport),
            owner_thread: thread::current().id(),
        }
    }

    pub fn list_peers(&self) -> Vec<usize> {
        list_peers(self.rank, self.size).collect()
    }

    pub fn is_usable_on_this_thread(&self) -> bool {
        self.traits.any_thread || thread::current().id() == self.owner_thread
    }

    /// Whether a background thread may use the transport while the caller's thread continues.
    pub fn supports_background_use(&self) -> bool {
        self.traits.any_thread && self.traits.independent
    }

    /// Fails if the transport is closed, or may not be used on this thread.
    pub fn get_transport(&mut self) -> Result<&mut dyn Transport> {
        if !self.is_usable_on_this_thread() {
            return Err(Error::Unavailable(
                "this transport works only on the thread that made the communicator: start MPI \
                 with MPI_THREAD_MULTIPLE"
                    .into(),
            ));
        }
        self.transport.as_deref_mut().ok_or(Error::Closed)
    }

    /// # Safety
    ///
    /// The messages must lie in host memory that `memory_owner` keeps allocated. Until the batch is
    /// complete nothing else may write to them, nor read those that are received.
    pub unsafe fn post(
        &mut self,
        tag: u8,
        memory_owner: MemoryOwner,
        sends: &[Message],
        receives: &[Message],
    ) -> Result<Arc<RequestBatch>> {
        // SAFETY: this function has the same requirements.
        let (batch, outgoing, incoming) =
            unsafe { RequestBatch::new(tag, memory_owner, sends, receives) };
        if !batch.is_complete() {
            self.get_transport()?.post(outgoing, incoming)?;
        }
        Ok(batch)
    }

    pub fn poll(&mut self) -> Result<()> {
        if self.traits.polled {
            self.get_transport()?.poll()
        } else {
            Ok(())
        }
    }

    /// Sends each of `destinations` its equal part of `payload`, and receives `bytes_per_receive`
    /// from each of `sources`.
    pub fn sendrecv_bytes(
        &mut self,
        tag: u8,
        destinations: &[usize],
        payload: &[u8],
        sources: &[usize],
        bytes_per_receive: usize,
    ) -> Result<ByteExchange> {
        let zeros = std::iter::repeat_n(0, sources.len() * bytes_per_receive);
        let bytes: Arc<[AtomicU8]> = payload
            .iter()
            .copied()
            .chain(zeros)
            .map(AtomicU8::new)
            .collect();
        // SAFETY: the range is that of `bytes`.
        let mut buffer =
            unsafe { BufferRange::from_raw_parts(bytes.as_ptr() as usize, bytes.len()) };
        let mut allocate_messages = |peers: &[usize], len: usize| -> Vec<_> {
            peers
                .iter()
                .map(|&peer| Message::new(peer, buffer.take(len)))
                .collect()
        };
        let sends = allocate_messages(destinations, payload.len() / destinations.len().max(1));
        let receives = allocate_messages(sources, bytes_per_receive);
        // SAFETY: the batch owns a clone of `bytes`, whose elements are mutable. `ByteExchange` never
        // writes them, and reads a message only once it has arrived.
        let batch = unsafe { self.post(tag, Arc::new(bytes.clone()), &sends, &receives)? };
        Ok(ByteExchange {
            batch,
            bytes,
            send_bytes: payload.len(),
            bytes_per_receive,
        })
    }

    pub fn receive_bytes(
        &mut self,
        tag: u8,
        sources: &[usize],
        bytes_per_receive: usize,
    ) -> Result<ByteExchange> {
        self.sendrecv_bytes(tag, &[], &[], sources, bytes_per_receive)
    }

    /// Sends `byte` to every other rank.
    pub fn send_to_all(&mut self, tag: u8, byte: u8) -> Result<Arc<RequestBatch>> {
        let peers = self.list_peers();
        Ok(self
            .sendrecv_bytes(tag, &peers, &vec![byte; peers.len()], &[], 0)?
            .batch)
    }

    pub fn close(&mut self, has_failed: bool) {
        if let Some(mut transport) = self.transport.take() {
            transport.close(has_failed);
        }
    }
}
