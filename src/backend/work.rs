//! Operations in flight, and the worker thread that completes them in order.
//!
//! The worker runs asynchronous calls on the host transport, and the watchdog of each call on NCCL.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::{JoinHandle, Thread};
use std::time::Instant;

use super::state::CommunicatorState;
use crate::error::Result;
use crate::sync::{lock, spawn_thread};
use crate::sys::cuda::{Event, Stream};
use crate::timeout::POLL_INTERVAL;
use crate::timeout::deadline::{Wakeup, back_off};
use crate::timeout::error_state::ignore_interrupts;

/// The worker may fall behind by this many enqueued calls, and at most by twice as many. The GPU's
/// own queue holds fewer, but a signature check on the host can take longer than its call.
const MAX_BACKLOG: usize = 512;

/// An operation on GPU streams, whose success is visible before the worker has reached it.
pub(crate) trait EnqueuedOperation: Send + Sync {
    fn has_succeeded(&self) -> bool;

    /// The event after its last kernel, once all of it is enqueued.
    fn get_end_event(&self) -> Option<&Event>;
}

/// One task of the worker.
struct Job {
    state: Arc<CommunicatorState>,
    worker_thread: Thread,
    operation: Option<Arc<dyn EnqueuedOperation>>,
    /// Set by the worker.
    result: OnceLock<Result<()>>,
    result_mutex: Mutex<()>,
    result_condvar: Condvar,
}

impl Job {
    fn poll_result(&self) -> Option<Result<()>> {
        let has_succeeded = || {
            self.operation
                .as_ref()
                .is_some_and(|operation| operation.has_succeeded())
        };
        self.result
            .get()
            .cloned()
            .or_else(|| has_succeeded().then_some(Ok(())))
    }

    fn set_result(&self, result: Result<()>) {
        self.result.get_or_init(|| result);
        let _guard = lock(&self.result_mutex);
        self.result_condvar.notify_all();
    }

    /// Waits until `get_result` returns one. An interrupt fails the communicator, which ends the
    /// worker's task. The wait still lasts until then, because the task uses the caller's tensors.
    fn wait_for(&self, get_result: impl Fn() -> Option<Result<()>>) -> Result<()> {
        let start_time = Instant::now();
        loop {
            if let Some(result) = get_result() {
                return result;
            }
            let has_failed = self
                .state
                .error_state
                .check_interrupt(Instant::now())
                .is_err();
            if has_failed || self.poll_result().is_some() {
                self.worker_thread.unpark();
            } else if self.operation.is_some() {
                back_off(start_time.elapsed(), Wakeup::Polling);
                continue;
            }
            let is_pending = |(): &mut ()| self.result.get().is_none();
            drop(self.result_condvar.wait_timeout_while(
                lock(&self.result_mutex),
                POLL_INTERVAL,
                is_pending,
            ));
        }
    }

    /// Waits until the worker has finished this job, and therefore all earlier ones.
    fn wait_for_worker(&self) -> Result<()> {
        self.wait_for(|| self.result.get().cloned())
    }
}

/// An operation that has been started.
#[derive(Clone)]
pub struct Work(Option<Arc<Job>>);

#[doc(hidden)]
impl PartialEq for Work {
    /// Whether both stand for the same operation, or for ones that were complete on return.
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Work {
    pub(crate) const COMPLETED: Self = Self(None);

    /// Blocks until the operation has ended, and returns its error if it failed.
    pub fn wait(&self) -> Result<()> {
        let Some(job) = &self.0 else {
            return Ok(());
        };
        job.state.check_process()?;
        job.state.report_result(job.wait_for(|| job.poll_result()))
    }

    /// Whether [`wait`](Self::wait) would return at once, with or without an error.
    pub fn is_completed(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|job| job.state.check_process().is_err() || job.poll_result().is_some())
    }

    /// On NCCL, makes the `CUstream` wait for the operation, and returns at once. Elsewhere it is
    /// [`wait`](Self::wait).
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the operation's GPU, or 0 for its default stream.
    pub unsafe fn wait_on_stream(&self, stream: usize) -> Result<()> {
        if let Some(job) = &self.0
            && job.state.check_process().is_ok()
            && let Some(operation) = &job.operation
            && let Some(end_event) = operation.get_end_event()
            && job.result.get().is_none()
        {
            let _context_guard = end_event.context.enter()?;
            return Stream(stream).wait(end_event);
        }
        self.wait()
    }
}

type Task = Box<dyn FnOnce(&CommunicatorState) -> Result<()> + Send>;

struct Worker {
    sender: Sender<(Task, Arc<Job>)>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn spawn() -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<(Task, Arc<Job>)>();
        let run_tasks = move || {
            ignore_interrupts();
            for (task, job) in receiver {
                let result = job.state.run_or_fail(|| task(&job.state));
                job.state.abort_backends();
                job.set_result(result);
            }
        };
        Ok(Self {
            sender,
            thread: spawn_thread(|builder| builder.spawn(run_tasks))?,
        })
    }
}

/// A communicator's jobs, in the order of its calls.
pub(crate) struct WorkQueue {
    state: Arc<CommunicatorState>,
    /// Spawned for the first job.
    worker: Option<Worker>,
    last_job: Option<Arc<Job>>,
    /// The job that the worker must finish before `limit_backlog` admits many more.
    backlog_checkpoint: Option<Arc<Job>>,
    calls_since_checkpoint: usize,
}

impl WorkQueue {
    pub fn new(state: Arc<CommunicatorState>) -> Self {
        Self {
            state,
            worker: None,
            last_job: None,
            backlog_checkpoint: None,
            calls_since_checkpoint: 0,
        }
    }

    /// Has the worker run `task`, whose error fails the communicator. `operation` is the one on the
    /// GPU that `task` waits for, if there is one.
    pub fn push(
        &mut self,
        operation: Option<Arc<dyn EnqueuedOperation>>,
        task: impl FnOnce(&CommunicatorState) -> Result<()> + Send + 'static,
    ) -> Result<Work> {
        let worker = match &mut self.worker {
            Some(worker) => worker,
            empty => empty.insert(Worker::spawn()?),
        };
        let job = Arc::new(Job {
            state: self.state.clone(),
            worker_thread: worker.thread.thread().clone(),
            operation,
            result: OnceLock::new(),
            result_mutex: Mutex::default(),
            result_condvar: Condvar::new(),
        });
        worker
            .sender
            .send((Box::new(task), job.clone()))
            .expect("the worker outlives its sender");
        self.last_job = Some(job.clone());
        Ok(Work(Some(job)))
    }

    pub fn is_idle(&self) -> bool {
        self.last_job
            .as_ref()
            .is_none_or(|job| job.result.get().is_some())
    }

    /// Called after each call that does not block. Blocks if the worker has fallen too far behind.
    pub fn limit_backlog(&mut self) -> Result<()> {
        self.calls_since_checkpoint = (self.calls_since_checkpoint + 1) % MAX_BACKLOG;
        if self.calls_since_checkpoint > 0 {
            return Ok(());
        }
        let previous_checkpoint =
            std::mem::replace(&mut self.backlog_checkpoint, self.last_job.clone());
        previous_checkpoint.map_or(Ok(()), |job| job.wait_for_worker())
    }

    /// Waits for all jobs, and returns the communicator's failure if there is one.
    pub fn drain(&mut self) -> Result<()> {
        self.last_job
            .take()
            .map_or(Ok(()), |job| job.wait_for_worker())?;
        self.state.error_state.check()
    }

    /// As [`drain`](Self::drain), and also ends the worker thread.
    pub fn shut_down(mut self) -> Result<()> {
        let result = self.drain();
        if let Some(Worker { sender, thread }) = self.worker {
            drop(sender);
            let _ = thread.join();
        }
        result
    }
}
