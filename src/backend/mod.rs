//! Backends execute validated calls: `host` over the host transport, and `nccl` on GPU streams.
//!
//! A call passes from the communicator through the [`router`], which selects its [`Backend`]. All
//! backends of a communicator share its [`state`] and its [`work`] queue.

mod host;
mod interface;
mod nccl;
pub(crate) mod router;
mod setup_status;
pub(crate) mod state;
pub(crate) mod work;

pub(crate) use self::interface::CallMode;
