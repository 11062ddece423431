//! NCCL as the host transport, for a trainer that has only an NCCL id.
//!
//! Batches of messages are staged through pinned memory, one batch at a time.

mod checksum;

use std::collections::VecDeque;
use std::slice;

use self::checksum::{CHECKSUM_BYTES, Checksums};
use super::{Incoming, Outgoing, Traits, Transport, TransportKind};
use crate::buffer::{BufferRange, Message};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::plan::topology::list_peers;
use crate::sys::cuda::memory::PinnedMemory;
use crate::sys::cuda::{Context, Event, OwnedStream, Stream};
use crate::sys::nccl::config::ChannelCount;
use crate::sys::nccl::{NcclComm, NcclId};
use crate::timeout::ABORT_DELAY;
use crate::timeout::deadline::{Deadline, START_UP};
use crate::timeout::error_state::ErrorState;

/// Enough for any one batch: what a pipeline slot sends and receives, or two descriptions of a
/// mismatch.
const STAGING_BYTES: usize = 16 << 20;

pub(crate) struct NcclTransport {
    comm: NcclComm,
    stream: Stream,
    staging: BufferRange,
    /// Owns `stream` and `staging` until the transport closes.
    resources: Option<(OwnedStream, PinnedMemory)>,
    queue: VecDeque<(Vec<Outgoing>, Vec<Incoming>)>,
    checksums: Checksums,
    /// The end of the first batch of `queue`, and its receives in `staging`.
    in_flight: Option<(Event, Vec<Message>)>,
}

impl NcclTransport {
    pub fn connect(
        id: NcclId,
        rank: usize,
        size: usize,
        ordinal: usize,
        config: &Config,
    ) -> Result<Self> {
        let context = Context::get(ordinal)?;
        let _context_guard = context.enter()?;
        let owned_stream = OwnedStream::new(context)?;
        let memory = PinnedMemory::new(context, STAGING_BYTES)?;
        let stream = owned_stream.stream;
        let staging = memory.range;
        let connect = move || {
            let comm = NcclComm::connect(context, id, rank, size, ChannelCount::One)?;
            let _context_guard = context.enter()?;
            // NCCL blocks while it connects a peer, so that happens here, under the deadline.
            let peers: Vec<_> = list_peers(rank, size).collect();
            // SAFETY: `memory` is otherwise unused, and is leaked if this thread is detached.
            unsafe { comm.enqueue_group(stream, |group| group.connect_peers(&peers, staging))? };
            stream.synchronize().map(|()| comm)
        };
        let error_state = ErrorState::new(rank, config.wait_settings);
        match Deadline::start(&error_state, START_UP).run_blocking(connect) {
            Ok(comm) => Ok(Self {
                comm: comm?,
                stream,
                staging,
                resources: Some((owned_stream, memory)),
                queue: VecDeque::new(),
                checksums: Checksums::new(size),
                in_flight: None,
            }),
            Err(error) => {
                std::mem::forget((owned_stream, memory));
                Err(error)
            }
        }
    }

    fn launch_next_batch(&mut self) -> Result<()> {
        let (Some((sends, receives)), None) = (self.queue.front(), &self.in_flight) else {
            return Ok(());
        };
        let mut unused = self.staging;
        let mut allocate_message = |peer, len: usize| {
            let padded_len = (len + CHECKSUM_BYTES).next_multiple_of(16);
            if padded_len > unused.len() {
                return Err(Error::Unavailable(
                    "too many ranks for CPU tensors over NCCL alone: use MPI".into(),
                ));
            }
            Ok(Message::new(
                peer,
                unused.take(padded_len).prefix(len + CHECKSUM_BYTES),
            ))
        };
        let staged_sends: Vec<_> = sends
            .iter()
            .map(|send| allocate_message(send.peer(), send.len()))
            .collect::<Result<_>>()?;
        let staged_receives: Vec<_> = receives
            .iter()
            .map(|receive| allocate_message(receive.peer(), receive.len()))
            .collect::<Result<_>>()?;
        for (send, Message { peer, buffer }) in sends.iter().zip(&staged_sends) {
            // SAFETY: `buffer` is in `self.staging`, which no operation uses while `in_flight` is empty.
            let packed =
                unsafe { slice::from_raw_parts_mut(buffer.address() as *mut u8, buffer.len()) };
            self.checksums.pack(*peer, send, packed);
        }
        let _context_guard = self.comm.context.enter()?;
        // SAFETY: the host leaves `self.staging` alone until the event below completes, and it is
        // freed only after the communicator has shut down.
        unsafe {
            self.comm.enqueue_group(self.stream, |group| {
                group.send_and_receive(&staged_sends, &staged_receives)
            })?;
        }
        self.in_flight = Some((
            Event::record(self.comm.context, self.stream)?,
            staged_receives,
        ));
        Ok(())
    }
}

impl Transport for NcclTransport {
    fn name(&self) -> &str {
        "nccl"
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Nccl
    }

    fn rank(&self) -> usize {
        self.comm.rank
    }

    fn size(&self) -> usize {
        self.comm.size
    }

    fn traits(&self) -> Traits {
        Traits {
            message_bytes: 1 << 20,
            // NCCL has no tags. Without short messages, all ranks post in the same order.
            short_messages: false,
            independent: false,
            ..Traits::default()
        }
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> Result<()> {
        self.queue.push_back((sends, receives));
        self.launch_next_batch()
    }

    fn poll(&mut self) -> Result<()> {
        let Some((end, staged_receives)) = &self.in_flight else {
            return Ok(());
        };
        if !end.is_complete()? {
            let to_peer_error =
                |error| Error::Peer(format!("rank {} lost a peer: {error}", self.comm.rank));
            return self.comm.check_async_error().map_err(to_peer_error);
        }
        let (sends, receives) = self.queue.pop_front().unwrap_or_default();
        for (mut receive, Message { peer, buffer }) in receives.into_iter().zip(staged_receives) {
            // SAFETY: `buffer` is in `self.staging`, and NCCL has finished writing it.
            let packed = unsafe { slice::from_raw_parts(buffer.address() as _, buffer.len()) };
            if let Some(message) = self.checksums.unpack(*peer, packed) {
                receive.copy_from_slice(message);
                receive.finish();
            } else {
                receive.fail("it has failed");
            }
        }
        sends.into_iter().for_each(Outgoing::finish);
        self.in_flight = None;
        self.launch_next_batch()
    }

    fn close(&mut self, has_failed: bool) {
        if has_failed {
            // A peer may still be receiving this rank's description of a mismatch.
            self.comm.abort(ABORT_DELAY);
        } else {
            self.comm.destroy();
        }
        self.comm.drop_after_shutdown(self.resources.take());
    }
}
