//! MPI as a transport, written once over a table of its functions.
//!
//! Rust programs fill the table from the `mpi` crate. Python fills it from the library that mpi4py
//! has loaded, so the wheel links no MPI and transfers need no GIL.

pub(crate) mod exit;
#[cfg(feature = "mpi")]
pub(crate) mod linked;
mod loaded;

use std::mem::{self, MaybeUninit};
use std::sync::Arc;

pub use self::loaded::LoadedMpi;
use super::{Incoming, Outgoing, Pending, Traits, Transport, TransportKind};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::launcher::Launcher;
use crate::sys::mpi::{Abi, Api, Functions};
use crate::timeout::deadline::{Deadline, START_UP, Wakeup, back_off};
use crate::timeout::error_state::ErrorState;
use crate::transport::request::SHUTDOWN_TAG;

/// A transport over a duplicate of `parent`.
///
/// # Safety
///
/// `parent` must be a live intracommunicator.
unsafe fn connect<A: Abi>(
    api: Api<A>,
    parent: A::Comm,
    config: &Config,
) -> Result<Box<dyn Transport>> {
    let api = Arc::new(api);
    // SAFETY: `parent` and `MPI_COMM_WORLD` are live.
    unsafe {
        let (_, world_size) = api.get_rank_and_size(api.comm_world);
        if world_size == 1
            && let Some(launcher @ Launcher { ranks: 2.., .. }) = Launcher::find()?
        {
            let remedy = match launcher.name {
                "torchrun" => "use backend=\"torch\" under torchrun",
                "srun" => "pass srun the --mpi option that this MPI needs, such as --mpi=pmix",
                _ => "use the mpirun that belongs to this MPI, or under srun its --mpi option",
            };
            return Err(Error::Unavailable(format!(
                "{launcher}, but MPI ({}) sees only 1, so each would train alone; {remedy}",
                api.get_library_name()
            )));
        }
        let duplicate = || Ok(Box::new(MpiTransport::duplicate(api.clone(), parent, config)?) as _);
        exit::install_exit_handler(&api, config.wait_settings.timeout);
        if api.get_rank_and_size(parent).1 == world_size {
            exit::reset_exit_channel(duplicate)?;
        }
        duplicate()
    }
}

struct MpiTransport<A: Abi> {
    api: Arc<Api<A>>,
    comm: A::Comm,
    rank: usize,
    size: usize,
    pending: Vec<(A::Request, Pending)>,
}

// SAFETY: MPI handles are not tied to a thread, and `Endpoint` enforces `Traits::any_thread`.
unsafe impl<A: Abi> Send for MpiTransport<A> {}

impl<A: Abi> MpiTransport<A> {
    /// # Safety
    ///
    /// `parent` must be a live intracommunicator.
    unsafe fn duplicate(api: Arc<Api<A>>, parent: A::Comm, config: &Config) -> Result<Self> {
        let Functions {
            comm_idup,
            test,
            comm_set_errhandler,
            ..
        } = api.functions;
        // MPI may write the new handle after a timeout, so it is freed only on success.
        let comm = Box::leak(Box::new(MaybeUninit::uninit())).as_mut_ptr();
        let mut request = MaybeUninit::uninit();
        let mut status = MaybeUninit::uninit();
        let mut is_complete = 0;
        // SAFETY: `parent` is live, and `comm` is read only after its request has completed.
        unsafe {
            let (rank, size) = api.get_rank_and_size(parent);
            let error_state = ErrorState::new(rank, config.wait_settings);
            let mut deadline = Deadline::start(&error_state, START_UP);
            let mut code = comm_idup(parent, comm, request.as_mut_ptr());
            while code == 0 && is_complete == 0 {
                // The request cannot be cancelled, and `MPI_Finalize` would wait for it.
                deadline
                    .check(Vec::new)
                    .inspect_err(|_| exit::mark_job_failed())?;
                back_off(deadline.elapsed(), Wakeup::Polling);
                code = test(request.as_mut_ptr(), &mut is_complete, status.as_mut_ptr());
            }
            let to_error =
                |cause| Error::Backend(format!("cannot duplicate the communicator: {cause}"));
            api.check_code(code).map_err(to_error)?;
            let comm = *Box::from_raw(comm);
            comm_set_errhandler(comm, api.errors_return);
            Ok(Self {
                api,
                comm,
                rank,
                size,
                pending: Vec::new(),
            })
        }
    }

    fn check_not_finalized(&self) -> Result<()> {
        if self.api.is_finalized() {
            return Err(Error::Unavailable(
                "MPI has been finalised: close the communicator first".into(),
            ));
        }
        Ok(())
    }

    fn start_request(&mut self, mut message: Pending) {
        let Functions { isend, irecv, .. } = self.api.functions;
        let mut request = MaybeUninit::uninit();
        let request_pointer = request.as_mut_ptr();
        // SAFETY: the message keeps its memory alive until the request ends, or else is leaked.
        // Messages are a few MiB at most, so their lengths fit.
        let code = unsafe {
            match &mut message {
                Pending::Send(transfer) => isend(
                    transfer.as_ptr().cast(),
                    transfer.len() as _,
                    self.api.byte,
                    transfer.peer() as _,
                    transfer.tag().into(),
                    self.comm,
                    request_pointer,
                ),
                Pending::Receive(transfer) => irecv(
                    transfer.as_mut_ptr().cast(),
                    transfer.len() as _,
                    self.api.byte,
                    transfer.peer() as _,
                    transfer.tag().into(),
                    self.comm,
                    request_pointer,
                ),
            }
        };
        match self.api.check_code(code) {
            // SAFETY: MPI has written the request.
            Ok(()) => self
                .pending
                .push((unsafe { request.assume_init() }, message)),
            failure => message.complete(failure),
        }
    }

    fn test_requests(&mut self) {
        let mut index = 0;
        while let Some((request, _)) = self.pending.get_mut(index) {
            let mut is_complete = 0;
            let mut status = MaybeUninit::uninit();
            // SAFETY: the request is live.
            let code = unsafe {
                (self.api.functions.test)(request, &mut is_complete, status.as_mut_ptr())
            };
            match self.api.check_code(code) {
                Ok(()) if is_complete == 0 => index += 1,
                result => self.pending.swap_remove(index).1.complete(result),
            }
        }
    }
}

impl<A: Abi> Transport for MpiTransport<A> {
    fn name(&self) -> &str {
        "mpi"
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Mpi
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn traits(&self) -> Traits {
        Traits {
            message_bytes: 512 << 10,
            polled: true,
            any_thread: self.api.any_thread,
            short_messages: true,
            notices_exits: false,
            independent: true,
        }
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> Result<()> {
        self.check_not_finalized()?;
        receives
            .into_iter()
            .for_each(|transfer| self.start_request(Pending::Receive(transfer)));
        sends
            .into_iter()
            .for_each(|transfer| self.start_request(Pending::Send(transfer)));
        Ok(())
    }

    fn poll(&mut self) -> Result<()> {
        self.check_not_finalized()?;
        self.test_requests();
        Ok(())
    }

    fn close(&mut self, has_failed: bool) {
        if self.api.is_finalized() {
            return;
        }
        for (request, message) in &mut self.pending {
            // Shutdown notices are left to arrive. Until they have, MPI reuses nothing of the communicator.
            if matches!(message, Pending::Receive(receive) if receive.tag() != SHUTDOWN_TAG) {
                // SAFETY: the request is live. One that has begun to arrive is not cancelled.
                unsafe { (self.api.functions.cancel)(request) };
            }
        }
        self.test_requests();
        // SAFETY: the handles are live, and are not used again. MPI completes freed requests.
        unsafe {
            for (request, _) in &mut self.pending {
                (self.api.functions.request_free)(request);
            }
            if has_failed {
                // The handle is not freed: stray messages could reach a later communicator that reused it.
                exit::mark_job_failed();
            } else {
                (self.api.functions.comm_free)(&mut self.comm);
            }
        }
    }
}

impl<A: Abi> Drop for MpiTransport<A> {
    fn drop(&mut self) {
        // MPI may still use the memory of messages that have not ended.
        self.pending.drain(..).for_each(mem::forget);
    }
}
