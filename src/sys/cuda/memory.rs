//! Memory that a GPU can reach. Allocating needs the context to be current.
//!
//! Freeing may wait for the whole GPU, but CUDA does not promise that it does. So an owner first
//! waits for its enqueued work. After a failure it waits only for a while, and then relies on CUDA's.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::{result, sys};

use crate::buffer::BufferRange;
use crate::error::Result;
use crate::sync::lock;
use crate::sys::cuda::{Context, DriverResult, Event, Stream};

fn describe_allocation(function_name: &str, byte_count: usize) -> String {
    format!(
        "{function_name} of {:.1} MiB",
        byte_count as f64 / f64::from(1 << 20)
    )
}

/// Zeroed GPU memory.
pub(crate) struct DeviceMemory {
    pub range: BufferRange,
    context: Context,
}

impl DeviceMemory {
    /// The memory is zeroed on `stream`.
    pub fn new(context: Context, byte_count: usize, stream: Stream) -> Result<Self> {
        // SAFETY: the memset stays within the new allocation.
        unsafe {
            let address = result::malloc_sync(byte_count)
                .with_function_name(&describe_allocation("cuMemAlloc", byte_count))?
                as usize;
            let memory = Self {
                range: BufferRange::from_raw_parts(address, byte_count),
                context,
            };
            result::memset_d8_async(address as _, 0, byte_count, stream.raw())
                .with_function_name("cuMemsetD8Async")?;
            Ok(memory)
        }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation, and its owner has waited for the enqueued work.
        self.context
            .release(|| unsafe { result::free_sync(self.range.address() as _) });
    }
}

/// GPU memory for small results. A pool would reserve 32 MiB for them, and freeing would wait for
/// the whole GPU, so a dropped buffer is cached for the next use.
pub(crate) struct CachedDeviceBuffer(Option<DeviceMemory>);

static CACHED_BUFFERS: Mutex<Vec<DeviceMemory>> = Mutex::new(Vec::new());

impl CachedDeviceBuffer {
    pub const BYTES: usize = 256 << 10;

    /// Enqueued work must have stopped using the memory before it is dropped.
    pub fn new(context: Context, stream: Stream) -> Result<Self> {
        let is_on_this_gpu = |cached: &mut DeviceMemory| cached.context.ordinal == context.ordinal;
        let cached = lock(&CACHED_BUFFERS).extract_if(.., is_on_this_gpu).next();
        let memory = cached.map_or_else(|| DeviceMemory::new(context, Self::BYTES, stream), Ok)?;
        Ok(Self(Some(memory)))
    }

    pub fn range(&self) -> BufferRange {
        self.0
            .as_ref()
            .map_or(BufferRange::EMPTY, |memory| memory.range)
    }
}

impl Drop for CachedDeviceBuffer {
    fn drop(&mut self) {
        lock(&CACHED_BUFFERS).extend(self.0.take());
    }
}

/// Zeroed host memory that kernels read and write at the same address.
pub(crate) struct PinnedMemory {
    pub range: BufferRange,
    context: Context,
}

impl PinnedMemory {
    pub fn new(context: Context, byte_count: usize) -> Result<Self> {
        // SAFETY: the zeroing stays within the new allocation.
        unsafe {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
            let pointer = result::malloc_host(byte_count, flags)
                .with_function_name(&describe_allocation("cuMemHostAlloc", byte_count))?;
            pointer.cast::<u8>().write_bytes(0, byte_count);
            let range = BufferRange::from_raw_parts(pointer as usize, byte_count);
            Ok(Self { range, context })
        }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation, and its owner has waited for the enqueued work.
        self.context
            .release(|| unsafe { result::free_host(self.range.address() as _) });
    }
}

/// GPU memory that is allocated and freed in stream order, with no wait on the host.
pub(crate) struct PooledMemory {
    pub range: BufferRange,
    context: Context,
    /// The end of the latest use.
    last_use: Mutex<Option<Event>>,
}

/// The freed bytes that a GPU's pool keeps for the next allocation.
const POOL_RELEASE_THRESHOLD: u64 = 1 << 30;

fn get_pool(context: Context) -> Result<sys::CUmemoryPool> {
    static POOLS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    let mut pools = lock(&POOLS);
    if let Some(&pool) = pools.get(&context.ordinal) {
        return Ok(pool as _);
    }
    let mut pool = null_mut();
    let mut release_threshold = POOL_RELEASE_THRESHOLD;
    // SAFETY: the properties are written in place, because zero is not a value of all their
    // enums. Their location is a type and a number in every CUDA version, under changing names.
    unsafe {
        let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let properties_pointer = properties.as_mut_ptr();
        (&raw mut (*properties_pointer).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32;
        (&raw mut (*properties_pointer).location)
            .cast::<[u32; 2]>()
            .write([device, context.ordinal as u32]);
        sys::cuMemPoolCreate(&mut pool, properties_pointer)
            .with_function_name("cuMemPoolCreate")?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut release_threshold).cast())
            .with_function_name("cuMemPoolSetAttribute")?;
    }
    pools.insert(context.ordinal, pool as usize);
    Ok(pool)
}

impl PooledMemory {
    pub fn new(context: Context, byte_count: usize, stream: Stream) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pool and the stream are live.
        unsafe {
            sys::cuMemAllocFromPoolAsync(
                &mut address,
                byte_count.max(1),
                get_pool(context)?,
                stream.raw(),
            )
        }
        .with_function_name(&describe_allocation("cuMemAllocFromPoolAsync", byte_count))?;
        Ok(Self {
            // SAFETY: the pool has just allocated at least `byte_count` at `address`.
            range: unsafe { BufferRange::from_raw_parts(address as usize, byte_count) },
            context,
            last_use: Mutex::new(Some(Event::record(context, stream)?)),
        })
    }

    /// Enqueues `work` on `stream`, after the memory's earlier uses.
    pub fn use_on(&self, stream: Stream, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut last_use = lock(&self.last_use);
        last_use.iter().try_for_each(|event| stream.wait(event))?;
        let result = work();
        *last_use = Some(Event::record(self.context, stream)?);
        result
    }
}

impl Drop for PooledMemory {
    fn drop(&mut self) {
        // The streams that used the memory may be gone, but the default one never is.
        self.context.release(|| {
            let _ = lock(&self.last_use)
                .iter()
                .try_for_each(|event| Stream(0).wait(event));
            // SAFETY: `self` owns the allocation, and the stream has waited for its last use.
            unsafe { result::free_async(self.range.address() as _, null_mut()) }
        });
    }
}
