//! Loads the kernels, once for each GPU, and launches them.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Mutex;

use cudarc::driver::{result, sys::CUmodule};

use super::args::{
    CODE_ROWS, LaunchArgs, PassArgs, REDUCE_ROWS, RESCALE_TILES, RoundingKeys, THREADS,
};
use super::source::{generate_source, list_compiler_options};
use crate::engine::guard::DigestArgs;
use crate::error::Result;
use crate::format::TILE;
use crate::plan::Segment;
use crate::sync::lock;
use crate::sys::cuda::{self, Context, DriverResult, NvtxRange, Stream};
use crate::sys::nvrtc::{Nvrtc, get_cache_directory};

const WARP_SIZE: usize = 32;

/// The values of one row: four for each thread of a warp.
const ROW_LEN: usize = 4 * WARP_SIZE;

/// A kernel whose only parameter is an `Args`.
struct Kernel<Args> {
    handle: usize,
    /// The name of its NVTX range.
    range_name: &'static str,
    _args: PhantomData<fn(Args)>,
}

impl<Args> Kernel<Args> {
    /// # Safety
    ///
    /// `module` must be loaded, and its function `symbol` must take one `Args`.
    unsafe fn load(module: CUmodule, symbol: &CStr, range_name: &'static str) -> Result<Self> {
        // SAFETY: `module` is loaded.
        let function = unsafe { result::module::get_function(module, symbol.into()) };
        let handle = function.with_function_name("cuModuleGetFunction")? as usize;
        Ok(Self {
            handle,
            range_name,
            _args: PhantomData,
        })
    }

    /// # Safety
    ///
    /// The memory that `args` points to must stay allocated until the kernel has run.
    unsafe fn launch(
        &self,
        stream: Stream,
        block_count: usize,
        thread_count: usize,
        args: &Args,
    ) -> Result<()> {
        let _range = NvtxRange::new(self.range_name);
        let grid = (block_count as u32, 1, 1);
        let block = (thread_count as u32, 1, 1);
        let parameters = &mut [std::ptr::from_ref(args).cast_mut().cast()];
        // SAFETY: modules are never unloaded, `Args` is the parameter's type, and the driver only
        // reads `args`.
        unsafe { result::launch_kernel(self.handle as _, grid, block, 0, stream.raw(), parameters) }
            .with_function_name("cuLaunchKernel")
    }
}

/// A kernel that processes segments.
pub(super) struct PassKernel {
    kernel: Kernel<LaunchArgs>,
    values_per_block: usize,
}

impl PassKernel {
    /// Processes `segments` in as few launches as hold them.
    ///
    /// # Safety
    ///
    /// `segments` and `pass` must satisfy the [engine contract](crate::engine).
    pub unsafe fn launch<'a>(
        &self,
        stream: Stream,
        pass: PassArgs,
        keys: RoundingKeys,
        segments: impl IntoIterator<Item = &'a Segment>,
    ) -> Result<()> {
        let mut args = LaunchArgs::new(pass);
        let mut segments = segments.into_iter().peekable();
        let mut block_count = 0;
        while let Some(segment) = segments.next() {
            args.push(segment, keys, block_count);
            block_count += segment.entry.view.len.div_ceil(self.values_per_block);
            if args.is_full() || segments.peek().is_none() {
                // SAFETY: `args` points only to `segments` and to the buffers of `pass`.
                unsafe { self.kernel.launch(stream, block_count, THREADS, &args)? };
                args.clear();
                block_count = 0;
            }
        }
        Ok(())
    }
}

pub(crate) struct Kernels {
    pub(super) encode: PassKernel,
    pub(super) decode: PassKernel,
    pub(super) reduce: PassKernel,
    pub(super) measure: PassKernel,
    pub(super) checksum: PassKernel,
    pub(super) rescale: PassKernel,
    pub(super) decode_sum: PassKernel,
    write_digest: Kernel<DigestArgs>,
    compare_digests: Kernel<DigestArgs>,
}

impl Kernels {
    /// The kernels of the GPU of `context`, which must be current.
    pub fn get(context: Context) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<usize, &'static Kernels>> = Mutex::new(BTreeMap::new());
        let mut loaded = lock(&LOADED);
        if let Some(kernels) = loaded.get(&context.ordinal) {
            return Ok(kernels);
        }
        let (_, architecture) = cuda::describe_device(context.ordinal)?;
        let kernels = Box::leak(Box::new(Self::load(architecture, list_compiler_options)?));
        loaded.insert(context.ordinal, kernels);
        Ok(kernels)
    }

    /// Loads every function now, because that must not happen while a collective is in flight.
    pub(crate) fn load(
        architecture: i32,
        list_options: impl Fn(i32) -> Vec<String>,
    ) -> Result<Self> {
        let (nvrtc, target) = Nvrtc::find_for(cuda::get_driver_version()?, architecture)?;
        let cubin = nvrtc.compile_cached(
            &generate_source(),
            &list_options(target),
            &get_cache_directory(),
        )?;
        // SAFETY: `cubin` is NVRTC's output, or a cached copy whose checksum matches.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) }
            .with_function_name("cuModuleLoadData")?;
        let load_pass = |symbol, range_name, values_per_warp: usize| -> Result<_> {
            Ok(PassKernel {
                // SAFETY: `PASS_KERNEL` declares each of these kernels with one `LaunchArgs`.
                kernel: unsafe { Kernel::load(module, symbol, range_name)? },
                values_per_block: values_per_warp * THREADS / WARP_SIZE,
            })
        };
        // SAFETY: `kernels/digest.cuh` declares both of these kernels with one `DigestArgs`.
        let load_digest = |symbol, range_name| unsafe { Kernel::load(module, symbol, range_name) };
        Ok(Self {
            encode: load_pass(c"halfwire_encode", "encode", CODE_ROWS * ROW_LEN)?,
            decode: load_pass(c"halfwire_decode", "decode", CODE_ROWS * ROW_LEN)?,
            reduce: load_pass(c"halfwire_reduce", "sum", REDUCE_ROWS * ROW_LEN)?,
            measure: load_pass(c"halfwire_measure", "measure", CODE_ROWS * ROW_LEN)?,
            checksum: load_pass(c"halfwire_checksum", "checksum", CODE_ROWS * ROW_LEN)?,
            rescale: load_pass(c"halfwire_rescale", "rescale", RESCALE_TILES * TILE)?,
            decode_sum: load_pass(c"halfwire_decode_sum", "finish", CODE_ROWS * ROW_LEN)?,
            write_digest: load_digest(c"halfwire_write_digest", "stamp")?,
            compare_digests: load_digest(c"halfwire_compare_digests", "verify")?,
        })
    }

    /// # Safety
    ///
    /// The target of `digest` must stay allocated until the kernel has run.
    pub unsafe fn write_digest(&self, stream: Stream, digest: &DigestArgs) -> Result<()> {
        // SAFETY: `digest` points only to its target.
        unsafe { self.write_digest.launch(stream, 1, WARP_SIZE, digest) }
    }

    /// # Safety
    ///
    /// The digests and the abort flags of `comparison` must stay allocated until the kernel has run.
    pub unsafe fn compare_digests(&self, stream: Stream, comparison: &DigestArgs) -> Result<()> {
        // SAFETY: `comparison` points only to those.
        unsafe {
            self.compare_digests
                .launch(stream, 1, WARP_SIZE, comparison)
        }
    }
}

/// A GPU whose kernels are loaded.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub context: Context,
    pub kernels: &'static Kernels,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Context::get(ordinal)?;
        let _context_guard = context.enter()?;
        Ok(Self {
            context,
            kernels: Kernels::get(context)?,
        })
    }
}
