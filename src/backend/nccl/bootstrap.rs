//! Decides among all ranks whether NCCL can be used, and initializes its two communicators.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use xxhash_rust::xxh3::xxh3_64;

use super::header_buffer::MAX_DIRECT_RANKS;
use super::resources::{CommRole, NcclResources};
use crate::backend::setup_status::{
    GPU_SETUP, all_gather_status, check_all_succeeded, describe_error, find_first_error,
};
use crate::backend::state::CommunicatorState;
use crate::config::environment::read_variable;
use crate::engine::cuda::Gpu;
use crate::error::{Error, Result};
use crate::plan::topology::{Topology, list_peers};
use crate::sync::spawn_thread;
use crate::sys::nccl::config::{ChannelCount, has_channel_limit, is_gpu_sharing_enabled};
use crate::sys::nccl::{DataType, NcclComm, NcclGroup, NcclId, NcclLibrary, ReduceOp};
use crate::timeout::{INIT_ERROR_TIMEOUT, INIT_STATUS_INTERVAL};
use crate::transport::TransportKind;

/// Up to this many ranks, each monitors all others for shutdown notices.
const MAX_FULLY_MONITORED_RANKS: usize = 16;

/// NCCL selects its algorithm, and therefore its connections, by size.
const WARM_UP_SIZES: [usize; 4] = [1 << 10, 1 << 18, 1 << 21, 1 << 24];

/// The variants of the protocol, which are the same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct ProtocolSettings {
    /// Whether headers and commit tokens are sent to each peer, so that all are connected at the start.
    pub is_direct: bool,
    /// Whether every rank's watchdog can use the host transport.
    pub has_async_control_channel: bool,
}

pub(super) struct InitPlan {
    pub settings: ProtocolSettings,
    /// By [`CommRole`].
    ids: [NcclId; 2],
    data_channel_count: ChannelCount,
}

/// What one rank contributes to the [`InitPlan`].
#[derive(BorshSerialize, BorshDeserialize)]
struct RankInfo {
    /// Equal for ranks that NCCL regards as on one host.
    host_hash: u64,
    /// Equal for ranks that NCCL would reject because they share a GPU.
    gpu_hash: u64,
    /// The ids, which only rank 0 creates, or the reason why this rank cannot use NCCL.
    ids: Result<Option<[[u8; 128]; 2]>, String>,
    supports_background_use: bool,
    has_channel_limit: bool,
}

impl RankInfo {
    fn collect(state: &CommunicatorState, gpu: Gpu, host_identity: &str) -> Result<Self> {
        let rank = state.topology.rank;
        let host = read_variable("NCCL_HOSTID").unwrap_or_else(|| host_identity.into());
        let gpu_hash = xxh3_64(&[host.as_bytes(), &gpu.context.get_uuid()?].concat());
        let _context_guard = gpu.context.enter()?;
        let create_ids = || Ok([NcclId::new()?.0, NcclId::new()?.0]);
        let ids = if rank == 0 {
            create_ids().map(Some)
        } else {
            NcclLibrary::get().map(|_| None)
        };
        Ok(Self {
            host_hash: xxh3_64(host.as_bytes()),
            gpu_hash: if is_gpu_sharing_enabled() {
                gpu_hash ^ rank as u64
            } else {
                gpu_hash
            },
            ids: ids.map_err(|error| describe_error(&error)),
            supports_background_use: state.supports_background_use,
            // Creating an id has read NCCL's configuration files.
            has_channel_limit: has_channel_limit(),
        })
    }
}

/// The indices of the first two of `keys` that are equal.
fn find_equal_pair(keys: impl Iterator<Item = u64>) -> Option<(usize, usize)> {
    let mut indices = HashMap::new();
    keys.enumerate()
        .find_map(|(index, key)| Some((indices.insert(key, index)?, index)))
}

/// A collective. The inner error says why NCCL cannot be used.
pub(super) fn agree_on_plan(
    state: &CommunicatorState,
    gpu: Gpu,
    host_identity: &str,
) -> Result<Result<InitPlan, String>> {
    let local_info = check_all_succeeded(state, RankInfo::collect(state, gpu, host_identity))?;
    let infos = state.run_or_fail(|| all_gather_status(state, &local_info, Duration::MAX))?;
    Ok(build_plan(&infos))
}

fn build_plan(infos: &[RankInfo]) -> Result<InitPlan, String> {
    if let Some(reason) = find_first_error(infos.iter().map(|info| info.ids.as_ref().err())) {
        return Err(reason);
    }
    if let Some((first, second)) = find_equal_pair(infos.iter().map(|info| info.gpu_hash)) {
        return Err(format!(
            "by ranks {first} and {second}, which share one GPU"
        ));
    }
    let has_async_control_channel = infos.iter().all(|info| info.supports_background_use);
    let has_one_rank_per_host = find_equal_pair(infos.iter().map(|info| info.host_hash)).is_none();
    // Over a network, direct mode saves steps. Within a host its connections take much memory, but
    // without the host transport only direct mode detects a send that meets a collective.
    let is_direct =
        infos.len() <= MAX_DIRECT_RANKS && (has_one_rank_per_host || !has_async_control_channel);
    let has_channel_limit = infos.iter().any(|info| info.has_channel_limit);
    Ok(InitPlan {
        settings: ProtocolSettings {
            is_direct,
            has_async_control_channel,
        },
        ids: infos[0]
            .ids
            .clone()?
            .expect("rank 0 creates the ids")
            .map(NcclId),
        data_channel_count: if has_channel_limit {
            ChannelCount::Default
        } else {
            ChannelCount::AtLeastFour
        },
    })
}

/// A collective that initializes NCCL. The inner error is that of the first rank where it failed.
///
/// A rank whose initialization fails leaves the others blocked in NCCL. So it runs on a thread that can
/// be detached, while the ranks exchange their status.
pub(super) fn initialize_comms(
    state: &CommunicatorState,
    resources: &Arc<NcclResources>,
    plan: InitPlan,
) -> Result<Result<(), String>> {
    let Topology { rank, size, .. } = state.topology;
    let (sender, receiver) = mpsc::channel();
    let thread_resources = resources.clone();
    let initialize = move || sender.send(connect_and_warm_up(&thread_resources, &plan, rank, size));
    let result = state.run_or_fail(|| {
        spawn_thread(|builder| builder.spawn(initialize))?;
        wait_for_all_ranks(state, &receiver)
    });
    match result {
        Ok(Ok(())) => state
            .lock_control_channel()
            .monitor_peers(list_monitored_peers(&state.topology)),
        Ok(Err(_)) => resources.abort(),
        Err(_) => {
            resources.abort();
            // Freeing waits for the whole GPU, where this rank's status message may be stuck.
            std::mem::forget(resources.clone());
        }
    }
    result
}

fn wait_for_all_ranks(
    state: &CommunicatorState,
    receiver: &Receiver<Result<()>>,
) -> Result<Result<(), String>> {
    // If NCCL is also the host transport, two threads must not use it at once. A rank then sends only
    // its final status, which a blocked peer never receives.
    let is_transport_nccl = state.transport_kind == TransportKind::Nccl;
    let mut deadline = state.start_deadline(GPU_SETUP);
    // `None` while this rank is initializing.
    let mut status: Option<Result<(), String>> = None;
    loop {
        status = status.or_else(|| match receiver.recv_timeout(INIT_STATUS_INTERVAL) {
            Ok(result) => Some(result.map_err(|error| describe_error(&error))),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err("halfwire panicked".into())),
        });
        let statuses = match &status {
            None if is_transport_nccl => {
                deadline.check(Vec::new)?;
                continue;
            }
            Some(Err(reason)) if is_transport_nccl => {
                all_gather_status(state, &status, INIT_ERROR_TIMEOUT).map_err(|_| {
                    Error::Unavailable(format!(
                        "GPU set-up failed on rank {}: {reason}",
                        state.topology.rank
                    ))
                })?
            }
            _ => all_gather_status(state, &status, Duration::MAX)?,
        };
        if let Some(reason) = find_first_error(
            statuses
                .iter()
                .map(|status| status.as_ref()?.as_ref().err()),
        ) {
            return Ok(Err(reason));
        }
        let pending_ranks: Vec<_> = (0..statuses.len())
            .filter(|&rank| statuses[rank].is_none())
            .collect();
        if pending_ranks.is_empty() {
            return Ok(Ok(()));
        }
        deadline.check(|| pending_ranks.clone())?;
    }
}

/// Blocks until all ranks have called it.
fn connect_and_warm_up(
    resources: &NcclResources,
    plan: &InitPlan,
    rank: usize,
    size: usize,
) -> Result<()> {
    let context = resources.gpu.context;
    for (role, channel_count) in [
        (CommRole::Data, plan.data_channel_count),
        (CommRole::Control, ChannelCount::One),
    ] {
        resources.set_comm(
            role,
            NcclComm::connect(context, plan.ids[role as usize], rank, size, channel_count)?,
        )?;
    }
    // NCCL connects each collective on its first use. It blocks the host and allocates while it does,
    // which is safest with nothing else in flight.
    let _context_guard = context.enter()?;
    let stream = resources.get_stream(0);
    let memory = resources.memory();
    // SAFETY: the operations below use only `memory`, and no call has been enqueued yet.
    let enqueue = |role, add_operation: &dyn Fn(&NcclGroup) -> Result<()>| unsafe {
        resources.enqueue_group(role, stream, add_operation)
    };
    for byte_count in WARM_UP_SIZES {
        let summed = memory.prefix(byte_count);
        let gathered = memory.prefix(size * (byte_count / size).max(1).next_multiple_of(16));
        enqueue(CommRole::Data, &|group| {
            group.all_reduce(summed, summed, DataType::F16, ReduceOp::Sum)
        })?;
        enqueue(CommRole::Data, &|group| group.all_gather(gathered))?;
    }
    enqueue(CommRole::Data, &|group| {
        group.broadcast(memory.prefix(1), 0)
    })?;
    stream.synchronize()?;
    if plan.settings.is_direct {
        let peers: Vec<_> = list_peers(rank, size).collect();
        // SAFETY: no call has been enqueued yet, and `stream` is synchronized below.
        unsafe { resources.connect_peers(&peers, stream)? };
    } else {
        let token = memory.prefix(size_of::<u64>());
        enqueue(CommRole::Control, &|group| {
            group.all_reduce(token, token, DataType::U64, ReduceOp::Sum)
        })?;
    }
    stream.synchronize()
}

/// The ranks whose shutdown notices this one monitors: those on its host, and enough others for a
/// failure to propagate to all ranks in a few steps.
fn list_monitored_peers(topology: &Topology) -> impl Iterator<Item = usize> {
    let Topology { rank, size, .. } = *topology;
    topology.peers().filter(move |peer| {
        let distance = (peer + size - rank) % size;
        size <= MAX_FULLY_MONITORED_RANKS
            || topology.host_ranks.contains(peer)
            || distance.is_power_of_two()
            || (size - distance).is_power_of_two()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_infos(hosts: &[u64], supports_background_use: bool) -> Vec<RankInfo> {
        let create_info = |(&host_hash, rank)| RankInfo {
            host_hash,
            gpu_hash: rank,
            ids: Ok((rank == 0).then_some([[7; 128]; 2])),
            supports_background_use,
            has_channel_limit: false,
        };
        hosts.iter().zip(0..).map(create_info).collect()
    }

    #[test]
    fn direct_mode_needs_few_ranks_on_separate_hosts_or_no_async_control_channel() {
        for (hosts, supports_background_use, expected) in [
            (&[0, 1, 2, 3][..], true, true),
            (&[0, 1, 2, 2], true, false),
            (&[0, 1, 2, 2], false, true),
            (&[0, 1, 2, 3, 4], false, false),
        ] {
            let plan = build_plan(&create_infos(hosts, supports_background_use)).unwrap();
            assert_eq!(plan.settings.is_direct, expected, "{hosts:?}");
        }
    }

    #[test]
    fn plan_names_the_ranks_that_cannot_use_nccl() {
        let mut infos = create_infos(&[0; 4], true);
        infos[3].gpu_hash = infos[1].gpu_hash;
        assert_eq!(
            build_plan(&infos).err().unwrap(),
            "by ranks 1 and 3, which share one GPU"
        );
        infos[2].ids = Err("NCCL was not found".into());
        assert_eq!(
            build_plan(&infos).err().unwrap(),
            "on rank 2: NCCL was not found"
        );
    }
}
