//! Compressed gradient collectives for distributed training.
//!
//! halfwire takes f32 gradients, sends them in 16, 8 or 4 bits, and hands back f32. Host tensors
//! are slices and are sent over MPI, threads or a [`Transport`] of your own. GPU tensors are
//! [`cudarc`] slices and are sent over NCCL, or else through the host. CUDA, NCCL and NVRTC are found
//! at run time, so the crate builds and runs without them.
//!
//! ```
//! use halfwire::{Communicator, Compression, Config, Policy, Reduce};
//!
//! let mut policy = Policy::new(Compression::Fp16);
//! policy.set("*.bias", Compression::None)?;
//!
//! // Two ranks as threads. A real trainer has a process for each, and uses `from_mpi`.
//! let ranks = Communicator::threads(2, &Config::default())?;
//! std::thread::scope(|scope| {
//!     for comm in &ranks {
//!         scope.spawn(|| {
//!             let mut weight = vec![comm.rank() as f32; 1000];
//!             let mut bias = vec![4.0f32; 10];
//!             let gradients = [("fc.weight", &mut weight), ("fc.bias", &mut bias)];
//!             comm.all_reduce(gradients, &policy, Reduce::MEAN).unwrap();
//!             assert_eq!((weight[0], bias[0]), (0.5, 4.0));
//!         });
//!     }
//! });
//! # Ok::<(), halfwire::Error>(())
//! ```
//!
//! # Features
//!
//! - `mpi` adds `Communicator::from_mpi`. Building it needs `mpicc` and libclang.
//! - `cuda-12000`, the default, picks cudarc's CUDA version, and runs on CUDA 12 and 13 drivers.
//!   Turn it off if your own dependency on cudarc picks one.

mod backend;
mod buffer;
mod checksum;
mod codec;
mod communicator;
mod config;
mod control;
mod diagnosis;
mod engine;
mod error;
mod format;
mod launcher;
mod plan;
mod policy;
mod report;
mod schedule;
mod stats;
mod sync;
mod sys;
mod tensor;
#[cfg(test)]
mod testing;
mod timeout;
pub mod transport;

#[cfg(feature = "mpi")]
pub use mpi;
pub use {cudarc, half};

pub use self::codec::{Packed, compress, compress_seeded, decompress};
pub use self::communicator::{Communicator, Group, Operation, Scope, Work};
pub use self::config::Config;
pub use self::config::route::{GpuOperation, Route};
pub use self::diagnosis::{Diagnosis, diagnose};
pub use self::error::{Error, Result};
pub use self::format::Compression;
pub use self::plan::reduce::{Accumulate, Reduce};
pub use self::policy::{Formats, Policy};
pub use self::report::{Report, TensorReport};
pub use self::stats::Stats;
pub use self::tensor::{DType, Device, Element, Tensor};
pub use self::transport::Transport;
#[doc(hidden)]
pub use self::{
    checksum::add_checksums, launcher::Launcher, sys::library::set_library_dirs,
    timeout::DEFAULT_TIMEOUT, timeout::DEFAULT_WARN_AFTER,
};
pub use crate::sys::cuda::gpu_count;
pub use crate::sys::library::LibraryInfo;
pub use crate::sys::nccl::NcclId;

/// Runs the manual's code.
#[cfg(all(doctest, feature = "mpi"))]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
