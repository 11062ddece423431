//! Bindings to NCCL. halfwire's protocol on top of them is in `backend/nccl`.

mod comm;
pub(crate) mod config;
mod group;
mod library;

pub(crate) use self::comm::NcclComm;
pub(crate) use self::group::{DataType, NcclGroup, ReduceOp};
pub use self::library::NcclId;
pub(crate) use self::library::NcclLibrary;
