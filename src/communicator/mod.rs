//! The public calls. They check their arguments, number the call and submit it to a backend.

mod connect;
mod dispatch;
mod measure;
mod operation;
mod scope;
mod validation;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use self::dispatch::Dispatcher;
pub use self::operation::{Group, Operation};
pub use self::scope::Scope;
use self::validation::count_gathered_values;
use crate::backend::CallMode;
use crate::backend::state::CommunicatorState;
pub use crate::backend::work::Work;
use crate::config::route::{GpuOperation, Route};
use crate::error::{Error, Result, try_allocate};
use crate::format::Compression;
use crate::plan::call::{Argument, OpType};
use crate::plan::reduce::Reduce;
use crate::plan::topology::split_rows;
use crate::policy::Formats;
use crate::stats::Stats;
use crate::sync::lock;
use crate::tensor::{Device, Element, Tensor, view::View};

/// One rank's end of a group of ranks.
///
/// All ranks make the same collective calls in the same order; a difference is an
/// [`Error::Mismatch`] that leaves the data untouched. Calls from several threads are serialized.
///
/// A call on GPU tensors over NCCL is enqueued on the tensors' stream and returns at once. If it
/// fails, the error comes from [`wait`](Self::wait) or from a later call. After any failure each
/// value is its input or its finished result, and every later call returns that first error.
pub struct Communicator {
    state: Arc<CommunicatorState>,
    transport_name: String,
    /// `None` once closed.
    dispatcher: Mutex<Option<Dispatcher>>,
    rounding_counter: Arc<AtomicU64>,
    is_closed: AtomicBool,
}

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Marks the current thread as inside a call, where a nested one would deadlock.
struct ReentrancyGuard;

impl ReentrancyGuard {
    fn acquire() -> Result<Self> {
        if IS_IN_CALL.replace(true) {
            return Err(Error::Unavailable(
                "halfwire cannot be called during another of its calls, as by a signal handler"
                    .into(),
            ));
        }
        Ok(Self)
    }
}

impl Drop for ReentrancyGuard {
    fn drop(&mut self) {
        IS_IN_CALL.set(false);
    }
}

impl Communicator {
    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.state.topology.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.topology.size
    }

    /// This rank's number among those on its host.
    pub fn local_rank(&self) -> usize {
        self.state
            .topology
            .host_ranks
            .partition_point(|&peer| peer < self.rank())
    }

    /// The name of the host transport, such as `mpi` or `threads`.
    pub fn backend(&self) -> &str {
        &self.transport_name
    }

    /// How long any one wait for other ranks may last.
    pub fn timeout(&self) -> Duration {
        self.state.error_state.settings.timeout
    }

    /// The bytes that this rank has sent.
    pub fn stats(&self) -> Stats {
        self.state.counters.read()
    }

    /// The error that the communicator has failed with, if any.
    pub fn failure(&self) -> Option<Error> {
        self.state.error_state.check().err()
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Calls `action` with the dispatcher locked, and reports its result.
    fn with_lock<T>(&self, action: impl FnOnce(&mut Option<Dispatcher>) -> Result<T>) -> Result<T> {
        self.state.check_process()?;
        let _reentrancy_guard = ReentrancyGuard::acquire()?;
        self.state
            .report_result(action(&mut lock(&self.dispatcher)))
    }

    fn with_dispatcher<T>(&self, action: impl FnOnce(&mut Dispatcher) -> Result<T>) -> Result<T> {
        self.with_lock(|dispatcher| action(dispatcher.as_mut().ok_or(Error::Closed)?))
    }

    /// Runs `operation` to its end, or on NCCL enqueues it on its tensors' stream.
    pub fn run(&self, operation: Operation<'_>) -> Result<()> {
        // SAFETY: the tensors are borrowed until the return, and their stream orders their later uses.
        self.with_dispatcher(|dispatcher| unsafe {
            dispatcher.submit(operation, CallMode::Blocking)
        })
        .map(drop)
    }

    /// Starts `operation`, for bindings to other languages. [`scope`](Self::scope) is the safe way.
    ///
    /// # Safety
    ///
    /// The tensors and their stream must stay valid, and the tensors otherwise unused, until the work
    /// has ended. After a failure, GPU tensors may be used or freed only in that stream's order.
    pub unsafe fn start(&self, operation: Operation<'_>) -> Result<Work> {
        // SAFETY: the tensors stay valid until the work has ended, which `CallMode::Async` requires.
        self.with_dispatcher(|dispatcher| unsafe { dispatcher.submit(operation, CallMode::Async) })
    }

    /// Replaces each tensor with its sum or mean over the ranks. All ranks get the same bits.
    ///
    /// Tensors of `f32`, `f16` and `bf16` are compressed; `f64` and integers are sent uncompressed.
    pub fn all_reduce<'a, 'f>(
        &self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        formats: impl Into<Formats<'f>>,
        reduce: Reduce,
    ) -> Result<()> {
        self.run(Operation::all_reduce(tensors, formats, reduce)?)
    }

    /// The rows that [`reduce_scatter`](Self::reduce_scatter) gives this rank, out of `rows`.
    pub fn shard(&self, rows: usize) -> Range<usize> {
        split_rows(rows, self.rank(), self.size())
    }

    /// Writes this rank's [`shard`](Self::shard) of the sum or mean of `input` to `output`. The sum
    /// is in f32, and is not compressed again.
    pub fn reduce_scatter<'a, 'f>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        format: impl Into<Formats<'f>>,
        reduce: Reduce,
    ) -> Result<()> {
        self.run(Operation::reduce_scatter(input, output, format, reduce)?)
    }

    /// A collective that gives the number of rows in each rank's `input`, for
    /// [`all_gather_into`](Self::all_gather_into).
    pub fn row_counts(&self, input: &Tensor<'_>) -> Result<Vec<usize>> {
        let row_counts = Arc::new(OnceLock::new());
        let row = View::contiguous(0, input.view.dtype, input.shape.row_len());
        self.run(Operation {
            op_type: OpType::CountRows {
                row_count: input.shape.row_count(),
                row_counts: row_counts.clone(),
            },
            arguments: vec![Argument {
                view: row,
                shape: input.shape.row_shape(),
                name: input.name.clone(),
                format: Compression::None,
            }],
            device: input.device,
            ..Operation::barrier()
        })?;
        let row_counts = row_counts.get().cloned().unwrap_or_default();
        count_gathered_values(&row_counts, input.shape.row_len()).map(|_| row_counts)
    }

    /// Writes all ranks' rows to `output`, in rank order. With compression this rank's own rows
    /// are rounded too, so all ranks get the same bits.
    pub fn all_gather_into<'a, 'f>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        rows: &[usize],
        format: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.run(Operation::all_gather(input, output, rows, format)?)
    }

    /// Returns all ranks' `values` in rank order. Their lengths may differ.
    pub fn all_gather<T: Element>(&self, values: &[T], format: Compression) -> Result<Vec<T>> {
        let rows = self.row_counts(&values.into())?;
        let len = rows.iter().sum();
        let mut output = try_allocate(len)?;
        output.resize(len, T::default());
        self.all_gather_into(values, &mut output, &rows, format)?;
        Ok(output)
    }

    /// Replaces each tensor with the one of rank `root`. With compression the root's is rounded too.
    pub fn broadcast<'a, 'f>(
        &self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        root: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.run(Operation::broadcast(tensors, root, formats)?)
    }

    /// Posts the sends and receives that `fill` adds together, so that they cannot deadlock. If
    /// `fill` fails, nothing is posted.
    pub fn group<'a>(&self, fill: impl FnOnce(&mut Group<'a>) -> Result<()>) -> Result<()> {
        let mut group = Group::default();
        fill(&mut group)?;
        self.run(Operation::group(group)?)
    }

    /// Sends tensors to rank `to`, which must receive the same list in one call.
    pub fn send<'a, 'f>(
        &self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        to: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.group(|group| group.send(tensors, to, formats))
    }

    /// Fills tensors from rank `source`.
    pub fn recv<'a, 'f>(
        &self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        source: usize,
        formats: impl Into<Formats<'f>>,
    ) -> Result<()> {
        self.group(|group| group.recv(tensors, source, formats))
    }

    /// Waits for this rank's earlier operations, and then for every rank to get here.
    pub fn barrier(&self) -> Result<()> {
        self.run(Operation::barrier())
    }

    /// Waits for all of this rank's operations. On NCCL, call it before using a step's gradients to
    /// change the weights.
    pub fn wait(&self) -> Result<()> {
        self.with_dispatcher(|dispatcher| dispatcher.queue.drain())
    }

    /// A collective that does now what the first one on GPU tensors would: it loads the kernels and
    /// starts NCCL. Until then, sends and receives among more than two ranks go through the host.
    pub fn connect_gpu(&self, ordinal: usize) -> Result<()> {
        let device = Device::Cuda { ordinal, stream: 0 };
        self.run(Operation {
            op_type: OpType::ConnectGpu,
            device,
            ..Operation::barrier()
        })
    }

    /// The route that GPU tensors take in `operation`, unless that is still undecided, and why.
    pub fn gpu_route(&self, operation: GpuOperation) -> Result<(Option<Route>, String)> {
        self.with_dispatcher(|dispatcher| Ok(dispatcher.router.describe_route(operation)))
    }

    /// The seed of int4's stochastic rounding. It advances with each collective that compresses.
    pub fn rounding_counter(&self) -> u64 {
        self.rounding_counter.load(Relaxed)
    }

    /// Sets the [rounding counter](Self::rounding_counter), as when resuming a run. It must be the
    /// same on all ranks.
    pub fn set_rounding_counter(&self, counter: u64) -> Result<()> {
        self.with_dispatcher(|dispatcher| {
            dispatcher.set_rounding_counter(counter);
            Ok(())
        })
    }

    /// Returns the rounding counter and advances it, for [`Operation::with_seed`].
    #[doc(hidden)]
    pub fn take_seed(&self) -> Result<u64> {
        self.with_dispatcher(|dispatcher| Ok(dispatcher.take_seed()))
    }

    /// Fails the communicator, as a failed operation would. This also ends another thread's wait.
    pub fn abort(&self, reason: &str) {
        let error = self.state.error_state.record(Error::Aborted(reason.into()));
        // Returning the error marks the failure as reported.
        let _ = self.with_dispatcher(|dispatcher| {
            dispatcher.finish_failure();
            Err::<(), _>(error)
        });
    }

    /// Waits for this rank's operations and frees everything, as dropping does. Returns a failure
    /// that no earlier call has returned.
    pub fn close(&self) -> Result<()> {
        if self.state.check_process().is_err() {
            return Ok(());
        }
        self.with_lock(|dispatcher| {
            self.is_closed.store(true, Relaxed);
            dispatcher.take().into_iter().for_each(Dispatcher::close);
            self.state.check_unreported_failure()
        })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // No other thread can hold the lock here, but in a forked child it may appear to be held.
        let dispatcher = self
            .dispatcher
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        if self.state.check_process().is_err() {
            // The threads, sockets and GPU state are the parent's.
            return std::mem::forget((dispatcher, self.state.clone()));
        }
        dispatcher.into_iter().for_each(Dispatcher::close);
        if let Err(error) = self.state.check_unreported_failure() {
            log::error!("{error}");
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Communicator(rank={}, size={}, backend={:?})",
            self.rank(),
            self.size(),
            self.transport_name
        )
    }
}
