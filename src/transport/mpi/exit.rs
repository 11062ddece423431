//! How a failed MPI job ends. `MPI_Finalize` would wait indefinitely for a stalled rank, so it is
//! made to call `MPI_Abort` instead, but not while other ranks are still saving their checkpoints.
//!
//! A rank notifies all others when a failure is reported to its program, and again when that
//! program exits.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::sync::lock;
use crate::sys::mpi::{Abi, Api};
use crate::timeout::MPI_EXIT_GRACE_PERIOD;
use crate::transport::Transport;
use crate::transport::endpoint::Endpoint;
use crate::transport::request::RequestBatch;

/// On the exit channel, the tag of a rank's last message. Every other tag reports a failure.
const EXIT_TAG: u8 = 0;

static HAS_JOB_FAILED: AtomicBool = AtomicBool::new(false);
static EXIT_HANDLER: Mutex<Option<ExitHandler>> = Mutex::new(None);

struct ExitHandler {
    abort_job: Box<dyn Fn() + Send>,
    process_id: u32,
    /// How long the exit waits for a rank whose program is handling a failure.
    timeout: Duration,
    /// `None` until there has been a communicator of all ranks.
    channel: Option<ExitChannel>,
    has_waited: bool,
}

/// Messages among all ranks, separate from those of any communicator.
struct ExitChannel {
    endpoint: Endpoint,
    /// It changes when all ranks connect again, and so have recovered from any earlier failure.
    failure_tag: u8,
    has_sent_failure: bool,
}

impl ExitHandler {
    fn wait_for_other_ranks(&mut self) {
        if mem::replace(&mut self.has_waited, true) {
            return;
        }
        let channel = self
            .channel
            .as_mut()
            .filter(|channel| channel.endpoint.is_usable_on_this_thread());
        let Some(ExitChannel {
            endpoint,
            failure_tag,
            ..
        }) = channel
        else {
            return thread::sleep(MPI_EXIT_GRACE_PERIOD);
        };
        let _ = endpoint.send_to_all(EXIT_TAG, 0);
        let peers = endpoint.list_peers();
        let [Ok(failures), Ok(exits)] =
            [*failure_tag, EXIT_TAG].map(|tag| endpoint.receive_bytes(tag, &peers, 1))
        else {
            return;
        };
        let start_time = Instant::now();
        while endpoint.poll().is_ok() && !exits.batch.is_complete() {
            let peers_without_failure = RequestBatch::list_missing_peers([&*failures.batch]);
            let is_handling_failure =
                |peer: &usize| peers_without_failure.binary_search(peer).is_err();
            let running_peers = RequestBatch::list_missing_peers([&*exits.batch]);
            let timeout = if running_peers.iter().any(is_handling_failure) {
                self.timeout.max(MPI_EXIT_GRACE_PERIOD)
            } else {
                MPI_EXIT_GRACE_PERIOD
            };
            if start_time.elapsed() > timeout {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Makes `MPI_Finalize` abort the job if it has failed. MPI must be initialized.
pub(super) fn install_exit_handler<A: Abi>(api: &Arc<Api<A>>, timeout: Duration) {
    let mut handler = lock(&EXIT_HANDLER);
    let handler = handler.get_or_insert_with(|| {
        let api = api.clone();
        let mut key = 0;
        // SAFETY: an `Api` exists only once MPI is initialized, and the callbacks have MPI's types.
        unsafe {
            (api.functions.create_keyval)(
                Some(do_not_copy::<A::Comm>),
                Some(on_finalize::<A::Comm>),
                &mut key,
                null_mut(),
            );
            (api.functions.set_attr)(api.comm_self, key, null_mut());
        }
        ExitHandler {
            // SAFETY: only `on_finalize` calls this, and MPI is still usable in that callback.
            abort_job: Box::new(move || _ = unsafe { (api.functions.abort)(api.comm_world, 1) }),
            process_id: std::process::id(),
            timeout: Duration::ZERO,
            channel: None,
            has_waited: false,
        }
    });
    handler.timeout = handler.timeout.max(timeout);
}

/// Called when all ranks create a communicator. The first call opens the exit channel with
/// `open_transport`, and later ones reset its record of failures.
pub(super) fn reset_exit_channel(
    open_transport: impl FnOnce() -> Result<Box<dyn Transport>>,
) -> Result<()> {
    if let Some(channel) = lock(&EXIT_HANDLER)
        .as_mut()
        .and_then(|handler| handler.channel.as_mut())
    {
        channel.failure_tag = channel.failure_tag % u8::MAX + 1;
        channel.has_sent_failure = false;
        return Ok(());
    }
    let channel = ExitChannel {
        endpoint: Endpoint::new(open_transport()?),
        failure_tag: 1,
        has_sent_failure: false,
    };
    if let Some(handler) = &mut *lock(&EXIT_HANDLER) {
        handler.channel = Some(channel);
    }
    Ok(())
}

/// From now on, finalizing MPI aborts the whole job.
pub(super) fn mark_job_failed() {
    HAS_JOB_FAILED.store(true, SeqCst);
}

/// Asks the other ranks not to abort the job while this rank's program handles a failure.
pub(in crate::transport) fn notify_failure_reported() {
    mark_job_failed();
    if let Some(channel) = lock(&EXIT_HANDLER)
        .as_mut()
        .and_then(|handler| handler.channel.as_mut())
        && channel.endpoint.is_usable_on_this_thread()
        && !mem::replace(&mut channel.has_sent_failure, true)
    {
        let _ = channel.endpoint.send_to_all(channel.failure_tag, 0);
    }
}

/// If the job has failed, or this program `has_crashed`, waits for the other ranks' programs to exit
/// too, and returns `true`. It is for a program that may exit without finalizing MPI.
pub fn leave_mpi_job(has_crashed: bool) -> bool {
    let has_failed = HAS_JOB_FAILED.fetch_or(has_crashed, SeqCst) || has_crashed;
    let mut handler = lock(&EXIT_HANDLER);
    // In a forked child, the job is the parent's.
    let handler = handler
        .as_mut()
        .filter(|handler| has_failed && handler.process_id == std::process::id());
    handler.map(ExitHandler::wait_for_other_ranks).is_some()
}

/// The delete callback of an attribute of `MPI_COMM_SELF`, which `MPI_Finalize` calls first.
unsafe extern "C" fn on_finalize<C>(_: C, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    let has_failed = leave_mpi_job(thread::panicking());
    if let Some(handler) = lock(&EXIT_HANDLER).take().filter(|_| has_failed) {
        eprintln!("halfwire: a rank has failed, so the whole MPI job ends");
        (handler.abort_job)();
    }
    0
}

unsafe extern "C" fn do_not_copy<C>(
    _: C,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a pointer to a writable flag.
    unsafe { *is_copied = 0 };
    0
}
