//! MPI from the `mpi` crate. Its raw functions are used, because its safe ones drop return codes.

use mpi::traits::Communicator;
use mpi::{Threading, ffi};

use crate::config::Config;
use crate::error::Result;
use crate::sys::mpi::{Api, Functions};
use crate::transport::Transport;

/// A transport over a duplicate of `parent`.
pub(crate) fn connect(parent: &impl Communicator, config: &Config) -> Result<Box<dyn Transport>> {
    // SAFETY: a live `parent` means that MPI is running, and the handles are constants.
    unsafe {
        let api = Api {
            functions: Functions::LINKED,
            comm_world: ffi::RSMPI_COMM_WORLD,
            comm_self: ffi::RSMPI_COMM_SELF,
            byte: ffi::RSMPI_UINT8_T,
            errors_return: ffi::RSMPI_ERRORS_RETURN,
            any_thread: mpi::environment::threading_support() == Threading::Multiple,
        };
        super::connect(api, parent.as_raw(), config)
    }
}
