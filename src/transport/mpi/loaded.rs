//! MPI from a library that another binding, such as mpi4py, has loaded and initialized.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::path::PathBuf;

use crate::config::Config;
use crate::error::{Result, invalid};
use crate::sys::library::LoadedLibrary;
use crate::sys::mpi::{Abi, Api, Functions};
use crate::transport::Transport;

/// An MPI whose handles are all of type `H`.
struct Uniform<H>(PhantomData<H>);

impl<H: Copy + 'static> Abi for Uniform<H> {
    type Comm = H;
    type Datatype = H;
    type Errhandler = H;
    type Request = H;
    /// Large enough for any MPI's.
    type Status = [u64; 16];
}

/// The handles of an MPI that is already running in this process.
#[derive(Clone, Debug)]
pub struct LoadedMpi {
    /// A loaded library through which the `MPI_` functions resolve.
    pub library: PathBuf,
    /// `MPI_COMM_WORLD`, `MPI_COMM_SELF`, `MPI_BYTE` and `MPI_ERRORS_RETURN`.
    pub constants: [usize; 4],
    /// The bytes of a handle: 4 in MPICH, where it is an integer, and 8 where it is a pointer.
    pub handle_size: usize,
    /// Whether MPI runs with `MPI_THREAD_MULTIPLE`.
    pub any_thread: bool,
}

impl LoadedMpi {
    /// A transport over a duplicate of `parent`. Every rank of it must call this.
    ///
    /// # Safety
    ///
    /// The fields must describe an initialized MPI, and `parent` must be a live intracommunicator.
    pub unsafe fn connect(&self, parent: usize, config: &Config) -> Result<Box<dyn Transport>> {
        // SAFETY: `parent` is live, and each handle type has `self.handle_size` bytes.
        unsafe {
            match self.handle_size {
                4 => self.connect_as(|handle| handle as c_int, parent, config),
                8 => self.connect_as(|handle| handle as *mut c_void, parent, config),
                size => invalid!("this MPI has handles of {size} bytes; 4 and 8 are supported"),
            }
        }
    }

    /// # Safety
    ///
    /// `parent` must be a live intracommunicator, and `H` the type of this MPI's handles.
    unsafe fn connect_as<H: Copy + 'static>(
        &self,
        to_handle: fn(usize) -> H,
        parent: usize,
        config: &Config,
    ) -> Result<Box<dyn Transport>> {
        let library = LoadedLibrary::open(&self.library, "process", libc::RTLD_NOLOAD)?;
        let [comm_world, comm_self, byte, errors_return] = self.constants.map(to_handle);
        // SAFETY: `parent` is live, and the functions' handles have the type `H`.
        unsafe {
            let api = Api::<Uniform<H>> {
                functions: Functions::load(&library)?,
                comm_world,
                comm_self,
                byte,
                errors_return,
                any_thread: self.any_thread,
            };
            super::connect(api, to_handle(parent), config)
        }
    }
}
