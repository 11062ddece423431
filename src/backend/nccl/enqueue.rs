//! Enqueues calls on the GPU's streams, one after another, and starts a watchdog for each.

use std::collections::BTreeSet;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::bootstrap::{self, ProtocolSettings};
use super::commit::CommitTokens;
use super::enqueued_call::EnqueuedCall;
use super::header_buffer::HeaderBuffer;
use super::link::NcclLink;
use super::resources::NcclResources;
use super::signature_check::Digests;
use super::streams::CallStreams;
use super::watchdog::Watchdog;
use crate::backend::interface::{Backend, CallMode};
use crate::backend::setup_status::check_all_succeeded;
use crate::backend::state::CommunicatorState;
use crate::backend::work::{Work, WorkQueue};
use crate::engine::cuda::{CudaEngine, Gpu};
use crate::error::{Error, Result};
use crate::plan::call::{Call, OpType};
use crate::plan::scratch::{Scratch, ScratchLayout};
use crate::schedule::Executor;
use crate::schedule::link::MessageLink;
use crate::sync::lock;
use crate::sys::cuda::{Event, NvtxRange};
use crate::sys::nccl::NcclComm;
use crate::tensor::DType;

const SCRATCH_BUDGET_BYTES: usize = 64 << 20;

pub(crate) struct NcclBackend {
    state: Arc<CommunicatorState>,
    resources: Arc<NcclResources>,
    pub(super) settings: ProtocolSettings,
    scratch: Scratch,
    /// Only the thread that submits calls locks it.
    protocol: Mutex<ProtocolState>,
}

/// The state that persists between calls.
struct ProtocolState {
    headers: HeaderBuffer,
    commit_tokens: CommitTokens,
    /// The peers that NCCL has connected for sends and receives, in both directions.
    connected_peers: BTreeSet<usize>,
    has_connected_reduction_peers: bool,
    last_call: Option<Arc<EnqueuedCall>>,
    free_slot: Option<FreeSlot>,
}

/// The scratch slot that an asynchronous call has released before its end.
struct FreeSlot {
    scratch_slot: usize,
    call: Arc<Call>,
    /// The call before that one, which may have used the slot from another stream.
    earlier_call: Option<Arc<EnqueuedCall>>,
}

fn get_end_event(call: &Option<Arc<EnqueuedCall>>) -> Option<&Event> {
    call.as_ref()?.end_event.get()
}

/// Whether a collective has sums in f32, which are the only ones to use sends and receives.
fn exchanges_shards(call: &Call) -> bool {
    let is_all_on_wire = call.sums_on_wire
        && call
            .arguments
            .iter()
            .all(|argument| argument.view.dtype == DType::F32);
    matches!(
        call.op_type,
        OpType::AllReduce(_) | OpType::ReduceScatter { .. }
    ) && !is_all_on_wire
}

impl NcclBackend {
    pub fn for_single_rank(state: Arc<CommunicatorState>, gpu: Gpu) -> Result<Self> {
        Self::allocate(
            state,
            gpu,
            ProtocolSettings {
                is_direct: true,
                has_async_control_channel: false,
            },
        )
    }

    /// A collective. The inner error says why NCCL cannot be used, and is the same on all ranks.
    pub fn connect(
        state: &Arc<CommunicatorState>,
        gpu: Gpu,
        host_identity: &str,
    ) -> Result<Result<Self, String>> {
        let plan = match bootstrap::agree_on_plan(state, gpu, host_identity)? {
            Ok(plan) => plan,
            Err(reason) => return Ok(Err(reason)),
        };
        let backend =
            check_all_succeeded(state, Self::allocate(state.clone(), gpu, plan.settings))?;
        Ok(bootstrap::initialize_comms(state, &backend.resources, plan)?.map(|()| backend))
    }

    fn allocate(
        state: Arc<CommunicatorState>,
        gpu: Gpu,
        settings: ProtocolSettings,
    ) -> Result<Self> {
        let topology = &state.topology;
        let layout = ScratchLayout::with_budget(topology, SCRATCH_BUDGET_BYTES, usize::MAX);
        let token_bytes = CommitTokens::count_recv_buffer_bytes(topology.size);
        let resources = NcclResources::new(
            gpu,
            layout.total_bytes() + HeaderBuffer::BYTES + token_bytes,
        )?;
        let mut memory = resources.memory();
        let scratch = Scratch::new(layout, memory.take(layout.total_bytes()));
        let protocol = ProtocolState {
            headers: HeaderBuffer::new(
                memory.take(HeaderBuffer::BYTES),
                topology.rank,
                topology.size,
                settings.is_direct,
            ),
            commit_tokens: CommitTokens::new(
                resources.abort_state(),
                memory.take(token_bytes),
                topology.size,
            ),
            // In direct mode, the bootstrap connects all peers.
            connected_peers: topology.peers().filter(|_| settings.is_direct).collect(),
            has_connected_reduction_peers: settings.is_direct,
            last_call: None,
            free_slot: None,
        };
        Ok(Self {
            state,
            resources: Arc::new(resources),
            settings,
            scratch,
            protocol: Mutex::new(protocol),
        })
    }

    pub(super) fn has_peers(&self) -> bool {
        self.resources.has_comms()
    }

    /// Fails if a peer has reported a failure, which a watchdog without the host transport cannot see.
    fn check_peer_failures(&self, call: &Call) -> Result<()> {
        let peers = self.state.list_call_peers(call);
        match self
            .state
            .lock_control_channel()
            .find_disconnected_peer(&peers, Duration::MAX)
        {
            Some(disconnect) => Err(self.state.start_deadline(call.name()).build_peer_error(
                Some(disconnect.peer),
                &disconnect.reason,
                &[],
            )),
            None => Ok(()),
        }
    }

    /// Returns the peers that NCCL has yet to connect for `call`, once all of them are in that call.
    ///
    /// Peers are connected on demand, because over NVSwitch each pair takes hundreds of MiB, and a sum
    /// on the wire needs none. NCCL blocks until a new peer answers, with no deadline.
    fn wait_for_unconnected_peers(
        &self,
        protocol: &mut ProtocolState,
        call: &Arc<Call>,
        queue: &mut WorkQueue,
    ) -> Result<Vec<usize>> {
        let mut peers = if !call.is_collective() {
            self.state.list_call_peers(call)
        } else if !protocol.has_connected_reduction_peers && exchanges_shards(call) {
            // Every rank takes part in this check, even one whose peers are all connected.
            protocol.has_connected_reduction_peers = true;
            let enqueued_call = self.enqueue_check_with(protocol, call)?;
            self.start_watchdog(call, &enqueued_call, queue)?;
            queue.drain()?;
            self.state.topology.list_reduction_peers()
        } else {
            Vec::new()
        };
        peers.retain(|peer| !protocol.connected_peers.contains(peer));
        if !call.is_collective() && !peers.is_empty() {
            queue.drain()?;
            let get_signature = |peer| self.state.get_signature(call, peer);
            let mut channel = self.state.lock_control_channel();
            let check = channel.start_check(peers.clone(), &get_signature, 0)?;
            channel.finish_check(&check, call.name(), &get_signature)?;
        }
        Ok(peers)
    }

    /// Numbers a new call. Returns its record, and that of the previous call.
    fn begin_call(
        &self,
        protocol: &mut ProtocolState,
        call: &Call,
        mode: CallMode,
    ) -> (Arc<EnqueuedCall>, Option<Arc<EnqueuedCall>>) {
        let enqueued_call = Arc::new(EnqueuedCall {
            sequence_number: protocol
                .last_call
                .as_ref()
                .map_or(1, |last| last.sequence_number + 1),
            end_event: OnceLock::new(),
            tensor_stream: (mode == CallMode::Async).then(|| call.device.stream()),
            resources: Arc::downgrade(&self.resources),
        });
        (
            enqueued_call.clone(),
            protocol.last_call.replace(enqueued_call),
        )
    }

    pub(super) fn start_watchdog(
        &self,
        call: &Arc<Call>,
        enqueued_call: &Arc<EnqueuedCall>,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        let watchdog = Watchdog::new(
            self.resources.clone(),
            self.settings.has_async_control_channel,
            call.clone(),
            enqueued_call.clone(),
        );
        queue.push(Some(enqueued_call.clone()), move |state| {
            watchdog.run(state)
        })
    }

    /// # Safety
    ///
    /// `streams` must be ordered after the earlier calls as [`CallStreams::new`] requires.
    unsafe fn create_link<'a>(
        &'a self,
        protocol: &'a mut ProtocolState,
        call: &Call,
        sequence_number: u64,
        streams: CallStreams<'a>,
    ) -> NcclLink<'a> {
        let compute_digest = |peer| self.state.get_signature(call, peer).digest();
        let digests = if call.is_collective() {
            Digests::Collective(compute_digest(self.state.topology.rank))
        } else {
            // Only a call on the host transport has unconnected peers, and it checks those there.
            let peers = self
                .state
                .list_call_peers(call)
                .into_iter()
                .filter(|peer| protocol.connected_peers.contains(peer));
            Digests::Pairwise(peers.map(|peer| (peer, compute_digest(peer))).collect())
        };
        // SAFETY: `allocate` has cut the headers and the tokens from the memory of `self.resources`.
        unsafe {
            NcclLink::new(
                &self.resources,
                &mut protocol.headers,
                &mut protocol.commit_tokens,
                streams,
                sequence_number,
                digests,
            )
        }
    }

    /// Enqueues the signature check of `call`, and nothing else of it.
    pub(super) fn enqueue_check(&self, call: &Call) -> Result<Arc<EnqueuedCall>> {
        self.enqueue_check_with(&mut lock(&self.protocol), call)
    }

    fn enqueue_check_with(
        &self,
        protocol: &mut ProtocolState,
        call: &Call,
    ) -> Result<Arc<EnqueuedCall>> {
        let context = self.resources.gpu.context;
        let _context_guard = context.enter()?;
        protocol.free_slot = None;
        let (enqueued_call, previous_call) = self.begin_call(protocol, call, CallMode::Blocking);
        let streams = [0, 1].map(|slot| self.resources.get_stream(slot));
        get_end_event(&previous_call).map_or(Ok(()), |event| streams[0].wait(event))?;
        let streams = CallStreams::new(context, streams, 0, None);
        // SAFETY: the stream of slot 0 has waited for the previous call.
        let mut link =
            unsafe { self.create_link(protocol, call, enqueued_call.sequence_number, streams) };
        link.finish()?;
        let end_event = link.streams.join()?;
        enqueued_call.end_event.get_or_init(|| end_event);
        Ok(enqueued_call)
    }

    /// Chooses the streams of `call`, and orders them after its inputs and after the earlier calls.
    fn prepare_streams<'a>(
        &self,
        call: &Call,
        mode: CallMode,
        previous_call: &'a Option<Arc<EnqueuedCall>>,
        free_slot: Option<FreeSlot>,
    ) -> Result<CallStreams<'a>> {
        let context = self.resources.gpu.context;
        let first_slot = free_slot
            .as_ref()
            .map_or(0, |free_slot| free_slot.scratch_slot);
        let mut streams = [first_slot, first_slot + 1].map(|slot| self.resources.get_stream(slot));
        match mode {
            CallMode::Blocking => streams[0] = call.device.stream(),
            CallMode::Async => streams[0].wait(&Event::record(context, call.device.stream())?)?,
        }
        let awaited_call = free_slot
            .as_ref()
            .map_or(previous_call, |free_slot| &free_slot.earlier_call);
        get_end_event(awaited_call).map_or(Ok(()), |event| streams[0].wait(event))?;
        let overlapped_end = free_slot.and_then(|_| get_end_event(previous_call));
        Ok(CallStreams::new(
            context,
            streams,
            first_slot,
            overlapped_end,
        ))
    }

    /// # Safety
    ///
    /// The tensors of `call` must stay allocated, and otherwise unused, until its kernels have run.
    unsafe fn enqueue_call(
        &self,
        call: &Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        if queue.is_idle() {
            self.check_peer_failures(call)?;
        }
        let _range = NvtxRange::new(call.name());
        let _context_guard = self.resources.gpu.context.enter()?;
        let protocol = &mut *lock(&self.protocol);
        let unconnected_peers = self.wait_for_unconnected_peers(protocol, call, queue)?;
        let can_overlap =
            mode == CallMode::Async && unconnected_peers.is_empty() && !queue.is_idle();
        let free_slot = protocol
            .free_slot
            .take()
            .filter(|free_slot| can_overlap && !call.may_depend_on(&free_slot.call));
        let (enqueued_call, previous_call) = self.begin_call(protocol, call, mode);
        let streams = self.prepare_streams(call, mode, &previous_call, free_slot)?;
        // The watchdog starts first, because enqueuing blocks once a stalled GPU's queue is full.
        let work = self.start_watchdog(call, &enqueued_call, queue)?;
        if !unconnected_peers.is_empty() {
            // SAFETY: this call does not overlap, so its stream has waited for all earlier calls.
            unsafe {
                self.resources
                    .connect_peers(&unconnected_peers, streams.streams[0])?
            };
            protocol.connected_peers.extend(unconnected_peers);
        }

        let scratch = self.scratch.with_first_slot(streams.first_scratch_slot);
        // SAFETY: the engine is given only the tensors of `call` and the memory of `self.resources`.
        let engine = unsafe { CudaEngine::new(self.resources.gpu.kernels, streams.streams) };
        // SAFETY: `prepare_streams` has ordered the streams.
        let mut link =
            unsafe { self.create_link(protocol, call, enqueued_call.sequence_number, streams) };
        Executor::new(
            engine,
            &mut link,
            self.state.build_call_context(call),
            scratch,
        )
        .run_with_wire_sums()?;

        let (end_event, free_scratch_slot) = match mode {
            CallMode::Blocking => (link.streams.join()?, None),
            CallMode::Async => link.streams.join_with_free_slot()?,
        };
        enqueued_call.end_event.get_or_init(|| end_event);
        protocol.free_slot = free_scratch_slot.map(|scratch_slot| FreeSlot {
            scratch_slot,
            call: call.clone(),
            earlier_call: previous_call,
        });
        queue.limit_backlog()?;
        Ok(work)
    }
}

impl Backend for NcclBackend {
    unsafe fn submit(
        self: Arc<Self>,
        call: Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        // SAFETY: a blocking call ends on its tensors' stream, and an asynchronous one before its
        // `Work` does. After a failure, the tensors' stream waits for the kernels.
        let result = self
            .state
            .run_or_fail(|| unsafe { self.enqueue_call(&call, mode, queue) });
        // Pairs with the fence in `EnqueuedCall::order_tensor_stream`.
        fence(SeqCst);
        if self.state.error_state.check().is_err() {
            // If CUDA itself has failed, no kernel runs any more.
            let _ = self.resources.order_after_own_streams(call.device.stream());
        }
        result
    }

    fn abort(&self, error: &Error) {
        self.resources.abort();
        // The other ranks detect a mismatch by themselves, and would report a failed peer instead.
        if self.has_peers() && !matches!(error, Error::Mismatch(_)) {
            self.state.lock_control_channel().send_failure_notice();
        }
    }

    fn close(&self, has_failed: bool) {
        if !has_failed {
            self.resources.list_comms().for_each(NcclComm::destroy);
        }
    }
}
