//! FFI: library loading, CUDA, NVRTC, NCCL and MPI.

pub(crate) mod cuda;
pub(crate) mod library;
pub(crate) mod mpi;
pub(crate) mod nccl;
pub(crate) mod nvrtc;
