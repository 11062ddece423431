//! The NCCL backend: the whole protocol that halfwire runs on top of `sys::nccl`.
//!
//! A call only enqueues kernels and NCCL operations on streams, and returns before it is known to be
//! valid. Each rank enqueues these steps:
//!
//! 1. The [signature check](signature_check) exchanges digests of the call, and compares them.
//! 2. The schedule's passes and transfers run through the [`link`], in scratch only.
//! 3. Each chunk's transfers are followed by [commit tokens](commit).
//! 4. The kernels that write to tensors check the tokens and the [abort flags](abort) first.
//!
//! Meanwhile the [`watchdog`] polls the call, and on a failure or timeout sets the abort flag and
//! aborts NCCL. [`bootstrap`] creates the two NCCL communicators, and [`streams`] overlaps calls.

mod abort;
mod bootstrap;
mod commit;
mod enqueue;
mod enqueued_call;
mod header_buffer;
mod link;
mod mirror;
mod resources;
mod signature_check;
mod streams;
mod watchdog;

pub(super) use self::enqueue::NcclBackend;
pub(super) use self::mirror::mirror_signatures;
