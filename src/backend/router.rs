//! Selects the backend of each call, and sets the GPU's backends up for the first call that needs one.

use std::sync::Arc;

use super::host::{HostBackend, StagedBackend};
use super::interface::Backend;
use super::nccl::{self, NcclBackend};
use super::setup_status::{GPU_SETUP, check_all_succeeded};
use super::state::CommunicatorState;
use super::work::WorkQueue;
use crate::config::route::{GpuOperation, Route, RouteSettings};
use crate::control::signature::{GROUP_OPERATION_NAME, Signature};
use crate::engine::cuda::Gpu;
use crate::error::{Result, invalid};
use crate::plan::call::{Call, OpType};
use crate::schedule::select_wire_sum;
use crate::sys::cuda::{self, Context, Stream};
use crate::tensor::Device;
use crate::transport::TransportKind;

pub(crate) struct Router {
    state: Arc<CommunicatorState>,
    route_settings: RouteSettings,
    host_identity: String,
    host_backend: Arc<HostBackend>,
    /// The communicator's only GPU, from the first call on it.
    gpu: Option<Gpu>,
    staged_backend: Option<Arc<StagedBackend>>,
    /// `None` until all ranks have set their GPUs up. An error says why NCCL cannot be used.
    nccl_backend: Option<Result<Arc<NcclBackend>, String>>,
}

/// Makes a failure of the communicator abort `backend`, for as long as that exists.
fn register_backend<B: Backend + 'static>(state: &CommunicatorState, backend: B) -> Arc<B> {
    let backend = Arc::new(backend);
    let weak_backend = Arc::downgrade(&backend);
    state.add_abort_handler(move |error| {
        if let Some(backend) = weak_backend.upgrade() {
            backend.abort(error);
        }
    });
    backend
}

/// Whether `call` changes nothing in a communicator of one rank.
fn is_identity_on_one_rank(call: &Call) -> bool {
    match &call.op_type {
        OpType::AllReduce(reduce) => reduce.scale == 1.0,
        op_type => matches!(op_type, OpType::Broadcast { .. }),
    }
}

impl Router {
    /// A collective. After an error the control channel is closed.
    pub fn connect(
        state: Arc<CommunicatorState>,
        route_settings: RouteSettings,
        host_identity: String,
    ) -> Result<Self> {
        let host_backend = HostBackend::connect(state.clone())
            .inspect_err(|_| state.lock_control_channel().close(true))?;
        Ok(Self {
            host_backend: register_backend(&state, host_backend),
            state,
            route_settings,
            host_identity,
            gpu: None,
            staged_backend: None,
            nccl_backend: None,
        })
    }

    /// Sets `call.sums_on_wire`, and returns the backend of `call`, or `None` if it has nothing to do.
    pub fn select_backend(
        &mut self,
        call: &mut Call,
        queue: &mut WorkQueue,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let rank_count = self.state.topology.size;
        if rank_count == 1 && is_identity_on_one_rank(call) {
            select_wire_sum(call, rank_count, call.device != Device::Cpu)?;
            return Ok(None);
        }
        let gpu = self.prepare_gpu(call, queue)?;
        let nccl_backend = self.select_nccl_backend(call)?;
        call.sums_on_wire = select_wire_sum(call, rank_count, nccl_backend.is_some())?;
        if let Some(nccl_backend) = nccl_backend {
            return Ok(Some(nccl_backend));
        }
        let backend: Arc<dyn Backend> = match gpu {
            Some(gpu) => self.get_or_create_staged_backend(gpu)?,
            None => self.host_backend.clone(),
        };
        Ok(Some(match &self.nccl_backend {
            Some(Ok(nccl_backend)) => nccl::mirror_signatures(nccl_backend, backend),
            _ => backend,
        }))
    }

    fn select_nccl_backend(&self, call: &Call) -> Result<Option<Arc<NcclBackend>>> {
        let (Some(operation), Some(nccl_backend)) = (call.gpu_operation(), &self.nccl_backend)
        else {
            return Ok(None);
        };
        let (route, _) = self.route_settings[operation as usize].resolve(self.get_nccl_error())?;
        Ok(nccl_backend
            .as_ref()
            .ok()
            .filter(|_| route == Route::Nccl)
            .cloned())
    }

    fn get_nccl_error(&self) -> Option<&str> {
        self.nccl_backend
            .as_ref()?
            .as_ref()
            .err()
            .map(String::as_str)
    }

    fn get_or_create_staged_backend(&mut self, gpu: Gpu) -> Result<Arc<StagedBackend>> {
        if let Some(backend) = &self.staged_backend {
            return Ok(backend.clone());
        }
        let backend = Arc::new(StagedBackend::new(self.state.clone(), gpu)?);
        Ok(self.staged_backend.insert(backend).clone())
    }

    /// Checks the device of `call`, and does any set-up that is due. Returns the GPU if the call
    /// transfers GPU tensors.
    fn prepare_gpu(&mut self, call: &Call, queue: &mut WorkQueue) -> Result<Option<Gpu>> {
        let Device::Cuda { ordinal, stream } = call.device else {
            return Ok(None);
        };
        if let Some(Gpu { context, .. }) = self.gpu
            && context.ordinal != ordinal
        {
            invalid!(
                "this communicator serves cuda:{}, not cuda:{ordinal}: make one for each GPU",
                context.ordinal
            );
        }
        if cuda::get_driver_version().is_ok() {
            let _context_guard = Context::get(ordinal)?.enter()?;
            Stream(stream).check_not_capturing()?;
        }
        let transfers_tensors = call.gpu_operation().is_some();
        if self.nccl_backend.is_none()
            && (transfers_tensors || matches!(call.op_type, OpType::ConnectGpu))
        {
            self.set_up_gpu(call, ordinal, queue)?;
        }
        Ok(self.gpu.filter(|_| transfers_tensors))
    }

    fn open_gpu(&mut self, ordinal: usize) -> Result<Gpu> {
        let gpu = self.gpu.map_or_else(|| Gpu::open(ordinal), Ok)?;
        Ok(*self.gpu.insert(gpu))
    }

    fn set_up_gpu(&mut self, call: &Call, ordinal: usize, queue: &mut WorkQueue) -> Result<()> {
        let state = self.state.clone();
        let rank_count = state.topology.size;
        // A group may involve only some ranks, so it is staged until all have set their GPUs up.
        let requires_nccl =
            self.route_settings[GpuOperation::SendRecv as usize].route == Route::Nccl;
        let involves_all_ranks = call.is_collective()
            || (!state.list_call_peers(call).is_empty() && (rank_count == 2 || requires_nccl));
        if involves_all_ranks {
            queue.drain()?;
        }
        let gpu = self.open_gpu(ordinal);
        let nccl_backend = if rank_count == 1 {
            Ok(NcclBackend::for_single_rank(state.clone(), gpu?)?)
        } else if involves_all_ranks {
            self.set_up_all_ranks(call, gpu)
                .inspect_err(|_| state.abort_backends())?
        } else {
            return gpu.map(drop);
        };
        self.nccl_backend = Some(nccl_backend.map(|backend| register_backend(&state, backend)));
        Ok(())
    }

    /// A collective at the start of `call`. The inner error says why NCCL cannot be used.
    fn set_up_all_ranks(
        &mut self,
        call: &Call,
        gpu: Result<Gpu>,
    ) -> Result<Result<NcclBackend, String>> {
        let state = self.state.clone();
        // The ranks' first groups need not be with each other.
        let get_signature = |peer| {
            if call.is_collective() {
                state.get_signature(call, peer)
            } else {
                Signature::of_settings(GROUP_OPERATION_NAME, &[])
            }
        };
        state.run_or_fail(|| {
            state
                .lock_control_channel()
                .check_all_ranks(GPU_SETUP, &get_signature, 0)
        })?;
        let gpu = check_all_succeeded(&state, gpu)?;

        let routes: Vec<_> = self
            .route_settings
            .iter()
            .map(|setting| setting.route)
            .collect();
        let nccl_backend = if routes.contains(&Route::Auto) || routes.contains(&Route::Nccl) {
            NcclBackend::connect(&state, gpu, &self.host_identity)?
        } else {
            Err("because all routes are HOST or MPI".into())
        };
        let nccl_backend = nccl_backend.map_err(|reason| format!("NCCL cannot be used {reason}"));
        let nccl_error = nccl_backend.as_ref().err().map(String::as_str);
        if self
            .route_settings
            .iter()
            .any(|setting| setting.describe(nccl_error).0 != Route::Nccl)
        {
            check_all_succeeded(&state, self.get_or_create_staged_backend(gpu))?;
        }
        if let Some(reason) = nccl_error
            && state.topology.rank == 0
            && routes.contains(&Route::Auto)
        {
            log::warn!("GPU tensors go through host memory, because {reason}");
        }
        Ok(nccl_backend)
    }

    /// The route that GPU tensors take in `operation`, unless that is undecided, and the reason.
    pub fn describe_route(&self, operation: GpuOperation) -> (Option<Route>, String) {
        let setting = &self.route_settings[operation as usize];
        if setting.route == Route::Auto && self.nccl_backend.is_none() {
            return (None, "no GPU collective has run yet".into());
        }
        match setting.describe(self.get_nccl_error()) {
            (Route::Nccl, reason) => (Some(Route::Nccl), reason),
            (_, reason) if self.state.transport_kind == TransportKind::Mpi => {
                (Some(Route::Mpi), reason)
            }
            (_, reason) => (Some(Route::Host), reason),
        }
    }

    /// Closes all backends. NCCL shuts down in the background while the host transport closes, and
    /// dropping `self` waits for it.
    pub fn close(self, has_failed: bool) {
        if let Some(Ok(backend)) = &self.nccl_backend {
            backend.close(has_failed);
        }
        self.host_backend.close(has_failed);
        if let Some(backend) = &self.staged_backend {
            backend.close(has_failed);
        }
    }
}
