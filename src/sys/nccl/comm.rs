//! An NCCL communicator that another thread can abort.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};

use super::config::{ChannelCount, NcclConfig};
use super::group::NcclGroup;
use super::library::{NcclId, NcclLibrary};
use crate::config::environment::read_variable;
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::sys::cuda::{Context, Stream};
use crate::timeout::{NCCL_CALL_GRACE_PERIOD, NCCL_SHUTDOWN_TIMEOUT};

/// `ncclInProgress`, which is not an error.
const IN_PROGRESS: c_int = 7;

/// A blocking communicator: a non-blocking one costs several times as much for each call.
pub(crate) struct NcclComm {
    library: &'static NcclLibrary,
    handle: usize,
    pub context: Context,
    pub rank: usize,
    pub size: usize,
    /// Held while a group is enqueued.
    call_lock: Arc<Mutex<()>>,
    /// Once it is set, `handle` is not used again.
    shutdown: Mutex<Option<Shutdown>>,
}

/// The thread that destroys or aborts a communicator.
struct Shutdown {
    thread: JoinHandle<()>,
    /// Takes values that the thread drops once NCCL's kernels have exited.
    deferred_drops: mpsc::Sender<Box<dyn Send>>,
}

impl NcclComm {
    /// Blocks until all ranks have called it, so the caller needs a deadline.
    pub fn connect(
        context: Context,
        id: NcclId,
        rank: usize,
        size: usize,
        channel_count: ChannelCount,
    ) -> Result<Self> {
        if read_variable("NCCL_COMM_BLOCKING").is_some_and(|value| value == "0") {
            return Err(Error::Unavailable(
                "NCCL_COMM_BLOCKING=0 rules out the blocking communicator that halfwire needs. \
                 For torch alone, set TORCH_NCCL_USE_COMM_NONBLOCKING=1 instead"
                    .into(),
            ));
        }
        let library = NcclLibrary::get()?;
        let _context_guard = context.enter()?;
        let id = ncclUniqueId {
            internal: id.0.map(|byte| byte as c_char),
        };
        let config = NcclConfig::new(channel_count);
        let mut handle = null_mut();
        // SAFETY: NCCL reads `config`, which states its own size, and writes only `handle`.
        library.check_status(unsafe {
            (library.functions.init_rank)(&mut handle, size as c_int, id, rank as c_int, &config)
        })?;
        Ok(Self {
            library,
            handle: handle as usize,
            context,
            rank,
            size,
            call_lock: Arc::default(),
            shutdown: Mutex::default(),
        })
    }

    /// Enqueues on `stream`, as one group, the operations that `add_operations` adds.
    ///
    /// # Safety
    ///
    /// Every buffer of those operations must be accessible from this GPU, and stay allocated until
    /// the group has run or the communicator has shut down. Nothing else may write to the buffers
    /// while it runs, nor read those that it writes.
    pub unsafe fn enqueue_group(
        &self,
        stream: Stream,
        add_operations: impl FnOnce(&NcclGroup) -> Result<()>,
    ) -> Result<()> {
        let _call_guard = lock(&self.call_lock);
        if lock(&self.shutdown).is_some() {
            return Err(Error::Closed);
        }
        let library = self.library;
        // SAFETY: `ncclGroupStart` only changes thread-local state.
        library.check_status(unsafe { (library.functions.group_start)() })?;
        let result = add_operations(&NcclGroup {
            library,
            comm: self.handle as _,
            rank: self.rank,
            size: self.size,
            stream,
        });
        // SAFETY: this ends the group above, and a shutdown waits for `call_lock`.
        result.and(library.check_status(unsafe { (library.functions.group_end)() }))
    }

    /// Fails if NCCL has lost a peer, which it can detect only over a network.
    pub fn check_async_error(&self) -> Result<()> {
        let shutdown = lock(&self.shutdown);
        let mut status = 0;
        if shutdown.is_none() {
            // SAFETY: holding `shutdown` keeps `handle` live, and NCCL allows this call
            // concurrently with others.
            unsafe { (self.library.functions.get_async_error)(self.handle as _, &mut status) };
        }
        self.library
            .check_status(if status == IN_PROGRESS { 0 } else { status })
    }

    /// Calls `ncclCommAbort` in the background after `delay`, which ends all operations.
    pub fn abort(&self, delay: Duration) {
        self.start_shutdown(self.library.functions.abort, delay);
    }

    /// Calls `ncclCommDestroy` in the background, which lets this rank's sends finish.
    pub fn destroy(&self) {
        self.start_shutdown(self.library.functions.destroy, Duration::ZERO);
    }

    /// `function` can block on a stalled peer or on another library's kernel, so it gets a thread.
    fn start_shutdown(&self, function: unsafe extern "C" fn(ncclComm_t) -> c_int, delay: Duration) {
        let mut shutdown = lock(&self.shutdown);
        if shutdown.is_some() {
            return;
        }
        let call_lock = self.call_lock.clone();
        let context = self.context;
        let handle = self.handle;
        let (deferred_drops, values_to_drop) = mpsc::channel();
        let thread = thread::spawn(move || {
            thread::sleep(delay);
            poll_until(|| call_lock.try_lock().is_ok(), NCCL_CALL_GRACE_PERIOD);
            context.release(|| {
                // SAFETY: `handle` is live, and `shutdown` keeps every later call from using it.
                // NCCL does not guarantee that a call which is still blocked survives this, but
                // nothing else unblocks it.
                unsafe { function(handle as _) };
                Ok(())
            });
            values_to_drop.into_iter().for_each(drop);
        });
        *shutdown = Some(Shutdown {
            thread,
            deferred_drops,
        });
    }

    /// Drops `memory`, which NCCL's kernels may be using, once the communicator has shut down.
    /// Aborts the communicator unless it is already shutting down.
    pub fn drop_after_shutdown(&self, memory: impl Send + 'static) {
        self.abort(Duration::ZERO);
        if let Some(shutdown) = &*lock(&self.shutdown) {
            let _ = shutdown.deferred_drops.send(Box::new(memory));
        }
    }
}

impl Drop for NcclComm {
    /// Waits for the shutdown, so that the process does not exit in the middle of it.
    fn drop(&mut self) {
        self.abort(Duration::ZERO);
        if let Some(Shutdown {
            thread,
            deferred_drops,
        }) = lock(&self.shutdown).take()
        {
            drop(deferred_drops);
            poll_until(|| thread.is_finished(), NCCL_SHUTDOWN_TIMEOUT);
        }
    }
}

fn poll_until(condition: impl Fn() -> bool, timeout: Duration) {
    let start_time = Instant::now();
    while !condition() && start_time.elapsed() < timeout {
        thread::sleep(Duration::from_millis(1));
    }
}
