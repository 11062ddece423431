//! The algorithms of the collectives, written once over an engine and a link.
//!
//! `algorithm.rs` selects one for a call over messages, and `peer_memory` over shared memory. The
//! terms chunk, shard, slice and segment are defined in [`crate::plan`].

mod algorithm;
mod context;
mod exchange;
mod exchange_plan;
mod executor;
mod hierarchical;
pub(crate) mod link;
mod packed;
pub(crate) mod peer_memory;
mod pipeline;
mod reduce;
mod reduce_plan;
mod wire;

pub(crate) use self::algorithm::select_wire_sum;
pub(crate) use self::context::CallContext;
pub(crate) use self::executor::Executor;
