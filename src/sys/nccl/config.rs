//! The configuration of a new NCCL communicator, and the NCCL variables that affect halfwire.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use crate::config::environment::read_variable;

/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

/// How many channels to request, which must be the same on all ranks. Each channel keeps a fixed
/// number of bytes in flight, and allocates buffers for every peer that it connects.
#[derive(Clone, Copy)]
pub(crate) enum ChannelCount {
    One,
    /// NCCL's own choice, which over sockets is two.
    Default,
    /// This overrides a user's lower limit.
    AtLeastFour,
}

/// Whether the user limits NCCL's channels. NCCL reads its configuration files into the environment
/// when it creates an id.
pub(crate) fn has_channel_limit() -> bool {
    let names = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
    names.into_iter().any(|name| read_variable(name).is_some())
}

/// Whether the user lets several ranks share a GPU. NCCL before 2.30 ignores the variable.
pub(crate) fn is_gpu_sharing_enabled() -> bool {
    read_variable("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value != "0")
}

/// `ncclConfig_t` as of NCCL 2.17. Later versions interpret it by its `size` and `version`.
#[repr(C)]
pub(crate) struct NcclConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

impl NcclConfig {
    pub fn new(channel_count: ChannelCount) -> Self {
        // NCCL rejects `min_ctas` without `max_ctas`.
        let (min_ctas, max_ctas) = match channel_count {
            ChannelCount::One => (1, 1),
            ChannelCount::Default => (UNSET, UNSET),
            ChannelCount::AtLeastFour => (4, 64),
        };
        Self {
            size: size_of::<Self>(),
            magic: 0xCAFE_BEEF,
            version: 21_700,
            blocking: UNSET,
            cga_cluster_size: UNSET,
            min_ctas,
            max_ctas,
            net_name: null(),
        }
    }
}
