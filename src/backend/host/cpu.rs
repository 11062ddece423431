//! The backend of CPU tensors, and of the calls that transfer no tensor.

use std::sync::{Arc, Mutex};

use fearless_simd::Level;
use memmap2::{Advice, MmapMut, MmapRaw};

use super::call_check::CallCheck;
use super::message_link::{HostMessageLink, get_scratch_layout};
use super::shared_memory::SharedMemorySegment;
use super::shared_memory_link::SharedMemoryLink;
use crate::backend::interface::{Backend, CallMode};
use crate::backend::state::CommunicatorState;
use crate::backend::work::{Work, WorkQueue};
use crate::buffer::BufferRange;
use crate::engine::cpu::CpuEngine;
use crate::error::{Error, Result};
use crate::plan::call::{Call, OpType};
use crate::plan::scratch::{Scratch, ScratchLayout};
use crate::schedule::Executor;
use crate::schedule::peer_memory::{PeerMemoryExecutor, StoreTuner};
use crate::sync::lock;

/// The most ranks for which the shared scratch has slices of a useful size.
const MAX_SHARED_MEMORY_RANKS: usize = 64;

/// The budget of one rank's part of the shared scratch.
const SHARED_SCRATCH_BUDGET_BYTES: usize = 8 << 20;

/// Short slices keep their values in the cache between passes.
const MAX_SHARED_SLICE_BYTES: usize = 256 << 10;

/// Where codes are exchanged.
enum HostScratch {
    /// All ranks are on one host, and read each other's codes in place.
    Shared {
        segment: Arc<SharedMemorySegment>,
        store_tuner: StoreTuner,
    },
    /// Codes are sent as messages. `memory` is mapped by the first call.
    Private {
        layout: ScratchLayout,
        memory: Option<Arc<MmapRaw>>,
    },
    Closed,
}

pub(crate) struct HostBackend {
    state: Arc<CommunicatorState>,
    scratch: Mutex<HostScratch>,
}

impl HostBackend {
    /// A collective.
    pub fn connect(state: Arc<CommunicatorState>) -> Result<Self> {
        let scratch = match connect_shared_memory(&state)? {
            Some(segment) => HostScratch::Shared {
                segment,
                store_tuner: StoreTuner::default(),
            },
            None => HostScratch::Private {
                layout: get_scratch_layout(&state),
                memory: None,
            },
        };
        Ok(Self {
            state,
            scratch: Mutex::new(scratch),
        })
    }

    /// Runs `call` to completion on this thread.
    ///
    /// # Safety
    ///
    /// The tensors of `call` must be allocated, and otherwise unused, until it returns.
    unsafe fn run_call(&self, call: &Call) -> Result<()> {
        let state = &*self.state;
        if let OpType::CountRows {
            row_count,
            row_counts,
        } = &call.op_type
        {
            let get_signature = |peer| state.get_signature(call, peer);
            let payloads = state.lock_control_channel().check_all_ranks(
                call.name(),
                &get_signature,
                *row_count as u64,
            )?;
            row_counts.get_or_init(|| {
                payloads
                    .into_iter()
                    .map(|payload| payload as usize)
                    .collect()
            });
            return Ok(());
        }
        let context = state.build_call_context(call);
        // SAFETY: the engine runs each pass before it returns, and is given only the tensors of
        // `call` and the scratch, which is locked. In shared memory, signals order the ranks' accesses.
        let engine = unsafe { CpuEngine::new(Level::new()) };
        match &mut *lock(&self.scratch) {
            HostScratch::Shared {
                segment,
                store_tuner,
            } => {
                let mut link = SharedMemoryLink {
                    check: CallCheck::start(state, call)?,
                    segment,
                };
                PeerMemoryExecutor::new(engine, &mut link, context, segment.scratch, store_tuner)
                    .run()
            }
            HostScratch::Private { layout, memory } => {
                let memory = match memory {
                    Some(memory) => memory,
                    empty => empty.insert(map_scratch(layout.total_bytes())?),
                };
                // SAFETY: the range is that of the mapping.
                let range = unsafe {
                    BufferRange::from_raw_parts(memory.as_mut_ptr() as usize, memory.len())
                };
                // SAFETY: `memory` owns `range`, and `self.scratch` is locked.
                let mut link = unsafe {
                    HostMessageLink::new(CallCheck::start(state, call)?, range, memory.clone())
                };
                Executor::new(engine, &mut link, context, Scratch::new(*layout, range)).run()
            }
            HostScratch::Closed => Err(Error::Closed),
        }
    }
}

fn connect_shared_memory(state: &CommunicatorState) -> Result<Option<Arc<SharedMemorySegment>>> {
    let topology = &state.topology;
    if !(2..=MAX_SHARED_MEMORY_RANKS).contains(&topology.size)
        || topology.host_ranks.len() < topology.size
    {
        return Ok(None);
    }
    let layout = ScratchLayout::with_budget(
        topology,
        SHARED_SCRATCH_BUDGET_BYTES,
        MAX_SHARED_SLICE_BYTES,
    );
    SharedMemorySegment::connect(&mut state.lock_control_channel(), layout)
}

fn map_scratch(byte_count: usize) -> Result<Arc<MmapRaw>> {
    let mapping = MmapMut::map_anon(byte_count)
        .map_err(|error| Error::Backend(format!("cannot allocate scratch: {error}")))?;
    // MPI's copies between processes have a cost for each page.
    let _ = mapping.advise(Advice::HugePage);
    Ok(Arc::new(mapping.into()))
}

impl Backend for HostBackend {
    unsafe fn submit(
        self: Arc<Self>,
        call: Arc<Call>,
        mode: CallMode,
        queue: &mut WorkQueue,
    ) -> Result<Work> {
        if mode == CallMode::Async && self.state.supports_background_use {
            // SAFETY: the tensors of an asynchronous call stay allocated until this task has ended.
            return queue.push(None, move |_| unsafe { self.run_call(&call) });
        }
        queue.drain()?;
        // SAFETY: the tensors of any call stay allocated until `submit` returns.
        unsafe { self.run_call(&call) }.map(|()| Work::COMPLETED)
    }

    fn abort(&self, error: &Error) {
        let mut channel = self.state.lock_control_channel();
        // The other ranks detect a mismatch or a timeout by themselves, and would report a closed
        // transport as a lost peer instead. But a transport with one queue is stuck until it closes.
        let stays_open = match error {
            Error::Mismatch(_) => true,
            Error::Timeout(_) => channel.endpoint.traits.independent,
            _ => false,
        };
        if !stays_open {
            channel.close(true);
        }
    }

    fn close(&self, has_failed: bool) {
        self.state.lock_control_channel().close(has_failed);
        *lock(&self.scratch) = HostScratch::Closed;
    }
}
