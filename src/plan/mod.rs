//! What a call transfers, and where its bytes are in scratch. Nothing here does I/O.
//!
//! - A *tile* is 256 consecutive values of one tensor.
//! - A *plan* lists tensors in the order in which they are transferred.
//! - A *slice* is a run of whole tiles of a plan, which can span tensors.
//! - A *segment* is the part of one tensor in a slice, with the addresses of its codes and scales.
//! - A *chunk* is what a schedule transfers in one pass through its phases.
//! - A *shard* is the slice of a chunk that one rank reduces.

pub(crate) mod call;
mod layout;
pub(crate) mod reduce;
pub(crate) mod scratch;
pub(crate) mod topology;

pub(crate) use self::layout::{Plan, PlanEntry, Segment, Slice};
