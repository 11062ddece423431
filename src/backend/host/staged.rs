//! The backend that stages GPU tensors through the host transport.
//!
//! The scratch is pinned host memory, which kernels write and read directly. So only encoded bytes
//! cross to the host, and staging consists of waiting for the kernels before each post.

use std::sync::Arc;

use super::call_check::CallCheck;
use super::message_link::{HostMessageLink, get_scratch_layout};
use crate::backend::interface::{Backend, CallMode};
use crate::backend::state::CommunicatorState;
use crate::backend::work::{Work, WorkQueue};
use crate::buffer::Message;
use crate::engine::cuda::{CudaEngine, Gpu};
use crate::error::{Error, Result};
use crate::plan::call::Call;
use crate::plan::scratch::{PIPELINE_DEPTH, Scratch};
use crate::schedule::Executor;
use crate::schedule::link::{DeferredChecks, MessageLink};
use crate::sys::cuda::memory::PinnedMemory;
use crate::sys::cuda::{self, Event, NvtxRange, OwnedStream, Stream};
use crate::timeout::deadline::{Wakeup, back_off};

pub(crate) struct StagedBackend {
    state: Arc<CommunicatorState>,
    gpu: Gpu,
    memory: Arc<PinnedMemory>,
    scratch: Scratch,
    /// The stream of asynchronous calls.
    async_stream: OwnedStream,
}

impl StagedBackend {
    pub fn new(state: Arc<CommunicatorState>, gpu: Gpu) -> Result<Self> {
        let _context_guard = gpu.context.enter()?;
        let layout = get_scratch_layout(&state);
        let memory = Arc::new(PinnedMemory::new(gpu.context, layout.total_bytes())?);
        let scratch = Scratch::new(layout, memory.range);
        Ok(Self {
            state,
            gpu,
            memory,
            scratch,
            async_stream: OwnedStream::new(gpu.context)?,
        })
    }

    /// Runs `call` to completion on this thread, with its kernels on `stream`. The GPU's context must
    /// be current.
    ///
    /// # Safety
    ///
    /// The tensors of `call` must be allocated, and otherwise unused, until the kernels on `stream`
    /// have run. After an error, some may still be enqueued.
    unsafe fn run_call(&self, call: &Call, stream: Stream) -> Result<()> {
        let _range = NvtxRange::new(call.name());
        let check = CallCheck::start(&self.state, call)?;
        // SAFETY: `self.memory` owns the scratch, and `check` excludes other calls.
        let link = unsafe { HostMessageLink::new(check, self.scratch.memory, self.memory.clone()) };
        // SAFETY: the engine is given only the tensors of `call` and the scratch. A call that succeeds
        // waits for `stream`, and after a failure `close` leaks the scratch.
        let engine = unsafe { CudaEngine::new(self.gpu.kernels, [stream; PIPELINE_DEPTH]) };
        Executor::new(
            engine,
            &mut StagedLink { link, stream },
            self.state.build_call_context(call),
            self.scratch,
        )
        .run()
    }

    /// As [`run_call`](Self::run_call), on the worker thread, after `inputs_ready`.
    ///
    /// # Safety
    ///
    /// The tensors of `call` must be allocated until it returns, and then be freed in the order of
    /// their stream.
    unsafe fn run_async_call(&self, call: &Call, inputs_ready: &Event) -> Result<()> {
        let _context_guard = self.gpu.context.enter()?;
        cuda::allow_calls_during_capture()?;
        let stream = self.async_stream.stream;
        stream.wait(inputs_ready)?;
        // SAFETY: after an error, the tensors' stream waits for `stream` below.
        let result = self
            .state
            .run_or_fail(|| unsafe { self.run_call(call, stream) });
        if result.is_err() {
            call.device
                .stream()
                .wait(&Event::record(self.gpu.context, stream)?)?;
        }
        result
    }
}

impl Backend for StagedBackend {
    unsafe fn submit(
        self: Arc<Self>,
        call: Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        let _context_guard = self.gpu.context.enter()?;
        let tensor_stream = call.device.stream();
        if mode == CallMode::Async && self.state.supports_background_use {
            let inputs_ready = Event::record(self.gpu.context, tensor_stream)?;
            // SAFETY: the tensors of an asynchronous call stay allocated until this task has ended.
            return queue.push(None, move |_| unsafe {
                self.run_async_call(&call, &inputs_ready)
            });
        }
        queue.drain()?;
        // SAFETY: the kernels run on the tensors' own stream, which orders their later uses.
        unsafe { self.run_call(&call, tensor_stream) }.map(|()| Work::COMPLETED)
    }

    /// The backend of CPU tensors closes the host transport.
    fn abort(&self, _: &Error) {}

    fn close(&self, has_failed: bool) {
        if has_failed {
            // Freeing waits for the whole GPU, where another library may be stuck on the same peer.
            std::mem::forget(self.memory.clone());
        }
    }
}

/// Waits for the kernels on `stream` before each post, and at the end of the call.
struct StagedLink<'a> {
    link: HostMessageLink<'a>,
    stream: Stream,
}

impl StagedLink<'_> {
    fn wait_for_kernels(&self) -> Result<()> {
        let mut deadline = self.link.check.start_deadline();
        while !self.stream.is_idle()? {
            deadline.check(Vec::new)?;
            back_off(deadline.elapsed(), Wakeup::Polling);
        }
        Ok(())
    }
}

impl DeferredChecks for StagedLink<'_> {}

impl MessageLink for StagedLink<'_> {
    fn post(&mut self, slot: usize, sends: &[Message], receives: &[Message]) -> Result<()> {
        self.wait_for_kernels()?;
        self.link.post(slot, sends, receives)
    }

    fn post_speculatively(
        &mut self,
        slot: usize,
        sends: &[Message],
        receives: &[Message],
        capacity_bytes: usize,
    ) -> Result<()> {
        self.wait_for_kernels()?;
        self.link
            .post_speculatively(slot, sends, receives, capacity_bytes)
    }

    fn wait(&mut self, slot: usize) -> Result<()> {
        self.link.wait(slot)
    }

    fn finish(&mut self) -> Result<()> {
        self.link.finish()?;
        self.wait_for_kernels()
    }
}
