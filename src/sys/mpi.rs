//! What halfwire uses of MPI, for any implementation's handles.

use std::ffi::{c_char, c_int, c_void};

use crate::error::Result;
use crate::sys::library::functions;

/// The types of one MPI's handles.
pub(crate) trait Abi: 'static {
    type Comm: Copy;
    type Datatype: Copy;
    type Errhandler: Copy;
    type Request;
    type Status;
}

pub(crate) type CopyAttribute<C> =
    unsafe extern "C" fn(C, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;
pub(crate) type DeleteAttribute<C> =
    unsafe extern "C" fn(C, c_int, *mut c_void, *mut c_void) -> c_int;

/// The MPI that the `mpi` crate links.
#[cfg(feature = "mpi")]
pub(crate) struct Linked;

#[cfg(feature = "mpi")]
impl Abi for Linked {
    type Comm = mpi::ffi::MPI_Comm;
    type Datatype = mpi::ffi::MPI_Datatype;
    type Errhandler = mpi::ffi::MPI_Errhandler;
    type Request = mpi::ffi::MPI_Request;
    type Status = mpi::ffi::MPI_Status;
}

/// Declares the table, and also fills it from the `mpi` crate.
macro_rules! mpi_functions {
    ($($field:ident = $name:ident($($argument:ty),*);)*) => {
        functions!(Functions<A: Abi> { $($field = $name($($argument),*) -> c_int;)* });

        #[cfg(feature = "mpi")]
        impl Functions<Linked> {
            pub const LINKED: Self = Self { $($field: mpi::ffi::$name,)* };
        }
    };
}

mpi_functions! {
    isend = MPI_Isend(*const c_void, c_int, A::Datatype, c_int, c_int, A::Comm, *mut A::Request);
    irecv = MPI_Irecv(*mut c_void, c_int, A::Datatype, c_int, c_int, A::Comm, *mut A::Request);
    test = MPI_Test(*mut A::Request, *mut c_int, *mut A::Status);
    cancel = MPI_Cancel(*mut A::Request);
    request_free = MPI_Request_free(*mut A::Request);
    comm_rank = MPI_Comm_rank(A::Comm, *mut c_int);
    comm_size = MPI_Comm_size(A::Comm, *mut c_int);
    comm_idup = MPI_Comm_idup(A::Comm, *mut A::Comm, *mut A::Request);
    comm_set_errhandler = MPI_Comm_set_errhandler(A::Comm, A::Errhandler);
    comm_free = MPI_Comm_free(*mut A::Comm);
    create_keyval = MPI_Comm_create_keyval(
        Option<CopyAttribute<A::Comm>>, Option<DeleteAttribute<A::Comm>>, *mut c_int, *mut c_void
    );
    set_attr = MPI_Comm_set_attr(A::Comm, c_int, *mut c_void);
    abort = MPI_Abort(A::Comm, c_int);
    finalized = MPI_Finalized(*mut c_int);
    error_string = MPI_Error_string(c_int, *mut c_char, *mut c_int);
    library_version = MPI_Get_library_version(*mut c_char, *mut c_int);
}

/// An initialized MPI. The unsafe code that uses it relies on all fields belonging to that library.
pub(crate) struct Api<A: Abi> {
    pub functions: Functions<A>,
    pub comm_world: A::Comm,
    pub comm_self: A::Comm,
    /// A datatype of one byte.
    pub byte: A::Datatype,
    pub errors_return: A::Errhandler,
    /// Whether MPI runs with `MPI_THREAD_MULTIPLE`.
    pub any_thread: bool,
}

// SAFETY: handles are not tied to a thread, and `any_thread` says which threads may call MPI.
unsafe impl<A: Abi> Send for Api<A> {}
// SAFETY: no field is mutated, and `any_thread` says which threads may call MPI.
unsafe impl<A: Abi> Sync for Api<A> {}

impl<A: Abi> Api<A> {
    /// This process's rank in `comm`, and the number of ranks.
    ///
    /// # Safety
    ///
    /// The communicator must be live.
    pub unsafe fn get_rank_and_size(&self, comm: A::Comm) -> (usize, usize) {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: `comm` is live, and MPI writes only `rank` and `size`.
        unsafe {
            (self.functions.comm_rank)(comm, &mut rank);
            (self.functions.comm_size)(comm, &mut size);
        }
        (rank as usize, size as usize)
    }

    pub fn is_finalized(&self) -> bool {
        let mut flag = 0;
        // SAFETY: MPI allows this call at any time.
        unsafe { (self.functions.finalized)(&mut flag) };
        flag != 0
    }

    /// Converts the return code of an MPI function.
    pub fn check_code(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the function only writes the text.
        let cause =
            read_string(|text, len| unsafe { (self.functions.error_string)(code, text, len) });
        Err(format!("MPI reports {cause}"))
    }

    /// Such as `Open MPI v4.1.6`.
    pub fn get_library_name(&self) -> String {
        // SAFETY: the function only writes the text.
        let version =
            read_string(|text, len| unsafe { (self.functions.library_version)(text, len) });
        let first = version.split([',', '\n']).next().unwrap_or_default();
        first.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// The buffer is longer than any MPI's limits on its strings.
fn read_string(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut bytes = vec![0u8; 1 << 16];
    let mut len = 0;
    write(bytes.as_mut_ptr().cast(), &mut len);
    String::from_utf8_lossy(&bytes[..len as usize]).into()
}
