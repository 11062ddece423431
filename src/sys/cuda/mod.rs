//! The CUDA driver, as far as halfwire needs it.
//!
//! This builds on cudarc's `result` layer. Its `safe` layer makes a context current permanently and
//! synchronises it, which a library in another framework's process must not do.

pub(crate) mod layout;
pub(crate) mod memory;
pub(crate) mod pointer;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};

use crate::error::{Error, Result};
use crate::sync::lock;

/// Converts a driver error, and names the function that returned it.
pub(crate) trait DriverResult<T> {
    fn with_function_name(self, function_name: &str) -> Result<T>;
}

impl<T> DriverResult<T> for Result<T, DriverError> {
    fn with_function_name(self, function_name: &str) -> Result<T> {
        self.map_err(|error| {
            let cause = error.error_string().unwrap_or_default().to_string_lossy();
            Error::Backend(format!("{function_name} failed: {cause} ({:?})", error.0))
        })
    }
}

impl DriverResult<()> for CUresult {
    fn with_function_name(self, function_name: &str) -> Result<()> {
        self.result().with_function_name(function_name)
    }
}

/// Initializes the driver, and returns the CUDA version that it supports, such as 13000.
pub(crate) fn get_driver_version() -> Result<i32> {
    static VERSION: OnceLock<Result<i32>> = OnceLock::new();
    let initialize = || {
        // SAFETY: loading the driver runs only its own initialisers, and then it is present.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::Unavailable(
                    "no NVIDIA driver (libcuda) is installed".into(),
                ));
            }
            result::init().with_function_name("cuInit")?;
            let mut version = 0;
            sys::cuDriverGetVersion(&mut version).with_function_name("cuDriverGetVersion")?;
            Ok(version)
        }
    };
    VERSION.get_or_init(initialize).clone()
}

/// The number of GPUs that halfwire can use; zero where there is no driver.
pub fn gpu_count() -> usize {
    let count = get_driver_version()
        .and_then(|_| result::device::get_count().with_function_name("cuDeviceGetCount"));
    count.map_or(0, |count| count as usize)
}

/// A GPU's name and its architecture, such as 90.
pub(crate) fn describe_device(ordinal: usize) -> Result<(String, i32)> {
    let device = result::device::get(ordinal as i32)
        .with_function_name(&format!("cuDeviceGet of GPU {ordinal}"))?;
    let get_attribute = |attribute| {
        // SAFETY: `device` is a handle that the driver has just returned.
        unsafe { result::device::get_attribute(device, attribute) }
            .with_function_name("cuDeviceGetAttribute")
    };
    let major = get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((
        result::device::get_name(device).with_function_name("cuDeviceGetName")?,
        major * 10 + minor,
    ))
}

/// A GPU's primary context, which halfwire holds until the process ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub ordinal: usize,
    handle: usize,
}

/// While this lives, its context is current on the thread. Then the caller's is again.
pub(crate) struct ContextGuard(PhantomData<*const ()>);

impl Context {
    pub fn get(ordinal: usize) -> Result<Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
        let mut contexts = lock(&CONTEXTS);
        if let Some(&handle) = contexts.get(&ordinal) {
            return Ok(Self { ordinal, handle });
        }
        get_driver_version()?;
        let device = result::device::get(ordinal as i32)
            .with_function_name(&format!("cuDeviceGet of GPU {ordinal}"))?;
        // SAFETY: `device` is a handle that the driver has just returned.
        let handle = unsafe { result::primary_ctx::retain(device) }
            .with_function_name("cuDevicePrimaryCtxRetain")? as usize;
        contexts.insert(ordinal, handle);
        Ok(Self { ordinal, handle })
    }

    pub fn enter(self) -> Result<ContextGuard> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.handle as _) }
            .with_function_name("cuCtxPushCurrent")?;
        Ok(ContextGuard(PhantomData))
    }

    /// Runs a destructor in the context, and ignores its error.
    pub fn release(self, destroy: impl FnOnce() -> Result<(), DriverError>) {
        if let Ok(_context_guard) = self.enter() {
            let _ = destroy();
        }
    }

    pub fn get_uuid(self) -> Result<[u8; 16]> {
        let device = result::device::get(self.ordinal as i32).and_then(result::device::get_uuid);
        Ok(device
            .with_function_name("cuDeviceGetUuid")?
            .bytes
            .map(|byte| byte as u8))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this pops what `enter` pushed on this thread.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// Lets this thread call CUDA while another captures a graph.
pub(crate) fn allow_calls_during_capture() -> Result<()> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call only swaps a setting of the thread.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }
        .with_function_name("cuThreadExchangeStreamCaptureMode")
}

/// While this lives, a profiler shows the thread in an NVTX range.
pub(crate) struct NvtxRange(PhantomData<*const ()>);

impl NvtxRange {
    pub fn new(name: &str) -> Self {
        nvtx::range_push!("halfwire {name}");
        Self(PhantomData)
    }
}

impl Drop for NvtxRange {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}

fn is_ready(status: CUresult, function_name: &str) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.with_function_name(function_name).map(|()| true),
    }
}

/// A live stream, the caller's or halfwire's. Its methods need the context to be current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stream(pub usize);

impl Stream {
    pub fn raw(self) -> sys::CUstream {
        self.0 as _
    }

    pub fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { sys::cuStreamWaitEvent(self.raw(), event.handle as _, 0) }
            .with_function_name("cuStreamWaitEvent")
    }

    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the handle is live.
        is_ready(unsafe { sys::cuStreamQuery(self.raw()) }, "cuStreamQuery")
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { sys::cuStreamSynchronize(self.raw()) }.with_function_name("cuStreamSynchronize")
    }

    pub fn check_not_capturing(self) -> Result<()> {
        // SAFETY: the handle is live.
        match unsafe { result::stream::is_capturing(self.raw()) } {
            Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => Ok(()),
            Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => {
                Err(Error::Unavailable(
                    "halfwire cannot be captured in a CUDA graph, because a replay would skip its \
                     checks between ranks: call it outside the capture"
                        .into(),
                ))
            }
            Err(error) => Err(error).with_function_name("cuStreamIsCapturing"),
        }
    }
}

/// One of halfwire's own streams. They have top priority, so that transfers start promptly.
pub(crate) struct OwnedStream {
    pub stream: Stream,
    context: Context,
}

impl OwnedStream {
    pub fn new(context: Context) -> Result<Self> {
        let (_, highest) = result::stream::get_priority_range()
            .with_function_name("cuCtxGetStreamPriorityRange")?;
        let stream_kind = result::stream::StreamKind::NonBlocking;
        let handle = result::stream::create_with_priority(stream_kind, highest)
            .with_function_name("cuStreamCreateWithPriority")?;
        let stream = Stream(handle as usize);
        Ok(Self { stream, context })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream, and CUDA lets its enqueued work complete.
        self.context
            .release(|| unsafe { result::stream::destroy(self.stream.raw()) });
    }
}

pub(crate) struct Event {
    handle: usize,
    pub context: Context,
}

impl Event {
    /// An event that marks the work now enqueued on `stream`.
    pub fn record(context: Context, stream: Stream) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        let handle = result::event::create(flags).with_function_name("cuEventCreate")? as usize;
        let event = Self { handle, context };
        // SAFETY: both handles are live.
        unsafe { sys::cuEventRecord(handle as _, stream.raw()) }
            .with_function_name("cuEventRecord")?;
        Ok(event)
    }

    pub fn is_complete(&self) -> Result<bool> {
        let _context_guard = self.context.enter()?;
        // SAFETY: the handle is live.
        is_ready(
            unsafe { sys::cuEventQuery(self.handle as _) },
            "cuEventQuery",
        )
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and CUDA keeps it for the streams that wait for it.
        self.context
            .release(|| unsafe { result::event::destroy(self.handle as _) });
    }
}
