//! Loads the NCCL library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::config::NcclConfig;
use crate::error::{Error, Result};
use crate::sys::library::{LibraryInfo, LibrarySpec, functions};

type Pointer = *mut c_void;

functions!(Functions {
    get_version = ncclGetVersion(*mut c_int) -> c_int;
    get_error_string = ncclGetErrorString(c_int) -> *const c_char;
    get_last_error = ncclGetLastError(ncclComm_t) -> *const c_char;
    get_unique_id = ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    init_rank = ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *const NcclConfig) -> c_int;
    destroy = ncclCommDestroy(ncclComm_t) -> c_int;
    abort = ncclCommAbort(ncclComm_t) -> c_int;
    get_async_error = ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    group_start = ncclGroupStart() -> c_int;
    group_end = ncclGroupEnd() -> c_int;
    send = ncclSend(Pointer, usize, ncclDataType_t, c_int, ncclComm_t, Pointer) -> c_int;
    recv = ncclRecv(Pointer, usize, ncclDataType_t, c_int, ncclComm_t, Pointer) -> c_int;
    all_reduce = ncclAllReduce(Pointer, Pointer, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, Pointer) -> c_int;
    all_gather = ncclAllGather(Pointer, Pointer, usize, ncclDataType_t, ncclComm_t, Pointer) -> c_int;
    broadcast = ncclBroadcast(Pointer, Pointer, usize, ncclDataType_t, c_int, ncclComm_t, Pointer) -> c_int;
});

const NCCL: LibrarySpec = LibrarySpec {
    name: "NCCL",
    variable: "HALFWIRE_NCCL_LIB",
    files: &["libnccl.so.2"],
};

pub(crate) struct NcclLibrary {
    pub(super) functions: Functions,
    pub info: LibraryInfo,
}

impl NcclLibrary {
    /// The process's NCCL, which is loaded once.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<NcclLibrary> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = NCCL.find(|library| {
            let functions = Functions::load(&library)?;
            let mut code = 0;
            // SAFETY: `ncclGetVersion` only writes `code`.
            unsafe { (functions.get_version)(&mut code) };
            let version = format_args!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
            let info = library.describe(functions.get_version as _, version);
            Ok(Self { functions, info })
        })?;
        Ok(LOADED.get_or_init(|| library))
    }

    /// Converts an `ncclResult_t`.
    pub(super) fn check_status(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both functions return NUL-terminated strings that NCCL owns, and
        // `ncclGetLastError` ignores its argument.
        let [name, details] = unsafe {
            [
                (self.functions.get_error_string)(status),
                (self.functions.get_last_error)(null_mut()),
            ]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Backend(
            format!("NCCL reports {name} {details}").trim().into(),
        ))
    }
}

/// Identifies a new NCCL communicator. One rank creates it, and shares its bytes with the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// A new id, which is valid for one communicator.
    pub fn new() -> Result<Self> {
        let library = NcclLibrary::get()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: `ncclGetUniqueId` only writes `id`.
        library.check_status(unsafe { (library.functions.get_unique_id)(&mut id) })?;
        Ok(Self(id.internal.map(|byte| byte as u8)))
    }
}
