//! Creates communicators.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::thread;

use xxhash_rust::xxh3::xxh3_64;

use super::Communicator;
use super::dispatch::Dispatcher;
use crate::backend::router::Router;
use crate::backend::state::CommunicatorState;
use crate::config::Config;
use crate::config::route::{GpuOperation, Route, RouteSettings};
use crate::control::ControlChannel;
use crate::control::signature::Signature;
use crate::error::{Error, Result, invalid};
use crate::plan::topology::Topology;
use crate::sys::nccl::NcclId;
use crate::timeout::deadline::START_UP;
use crate::timeout::error_state::ErrorState;
use crate::transport::nccl::NcclTransport;
use crate::transport::threads::ThreadTransport;
use crate::transport::{Transport, TransportKind};

/// The most ranks that a communicator may have.
const MAX_RANKS: usize = 4096;

fn check_size(rank: usize, size: usize) -> Result<()> {
    if rank >= size || size > MAX_RANKS {
        invalid!("cannot be rank {rank} of {size}: a communicator has 1 to {MAX_RANKS} ranks");
    }
    Ok(())
}

impl Communicator {
    /// A communicator over any transport. Every rank must call this.
    pub fn from_transport(transport: Box<dyn Transport>, config: &Config) -> Result<Self> {
        let rank = transport.rank();
        check_size(rank, transport.size())?;
        let transport_name = transport.name().to_owned();
        let transport_kind = transport.kind();
        let error_state = Arc::new(ErrorState::new(rank, config.wait_settings));
        let mut channel = ControlChannel::new(transport, error_state.clone());
        let host_identity = config.read_host_identity();

        let mut agree_on_settings = || {
            let route_settings = GpuOperation::ALL
                .iter()
                .map(|&operation| config.read_route_setting(operation))
                .collect::<Result<_>>()?;
            let hosts = compare_settings(
                &mut channel,
                &route_settings,
                env!("CARGO_PKG_VERSION"),
                &host_identity,
            )?;
            if transport_kind != TransportKind::Mpi && hosts.len() > 1 {
                check_no_route_needs_mpi(&route_settings, &transport_name)?;
            }
            Ok((route_settings, hosts))
        };
        let (route_settings, hosts) = agree_on_settings().inspect_err(|_| channel.close(true))?;

        let state = Arc::new(CommunicatorState::new(
            Topology::new(rank, &hosts),
            transport_kind,
            error_state,
            channel,
        ));
        let router = Router::connect(state.clone(), route_settings, host_identity)?;
        let rounding_counter = Arc::new(AtomicU64::new(0));
        Ok(Self {
            dispatcher: Mutex::new(Some(Dispatcher::new(
                state.clone(),
                router,
                rounding_counter.clone(),
            ))),
            state,
            transport_name,
            rounding_counter,
            is_closed: false.into(),
        })
    }

    /// Communicators for `size` threads of this process, in rank order. One rank works alone.
    pub fn threads(size: usize, config: &Config) -> Result<Vec<Self>> {
        Self::threads_with(size, |_| config.clone())
    }

    /// As [`threads`](Self::threads), with each rank's own settings.
    pub fn threads_with(size: usize, config: impl Fn(usize) -> Config) -> Result<Vec<Self>> {
        check_size(0, size)?;
        thread::scope(|scope| {
            let spawn_rank = |(transport, rank)| {
                let config = config(rank);
                scope.spawn(move || Self::from_transport(Box::new(transport), &config))
            };
            let threads: Vec<_> = ThreadTransport::create_all(size)
                .zip(0..)
                .map(spawn_rank)
                .collect();
            let join = |thread: thread::ScopedJoinHandle<'_, _>| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            threads.into_iter().map(join).collect()
        })
    }

    /// A communicator over a duplicate of an MPI communicator. Every rank of it must call this.
    ///
    /// Asynchronous operations overlap with the caller only under `Threading::Multiple`. Drop the
    /// communicator before the `Universe`. After a failure or during a panic, finalising MPI then
    /// ends the whole job instead of waiting for ranks that may never come. It first waits, up to
    /// the timeout, for other ranks whose programs are dealing with the failure.
    #[cfg(feature = "mpi")]
    pub fn from_mpi(comm: &impl mpi::traits::Communicator, config: &Config) -> Result<Self> {
        Self::from_transport(
            crate::transport::mpi::linked::connect(comm, config)?,
            config,
        )
    }

    /// A communicator over NCCL alone, on GPU number `gpu`. Every rank must call this with the
    /// same `id`, which one of them has made and shared.
    pub fn from_nccl(
        id: NcclId,
        rank: usize,
        size: usize,
        gpu: usize,
        config: &Config,
    ) -> Result<Self> {
        check_size(rank, size)?;
        let comm = Self::from_transport(
            Box::new(NcclTransport::connect(id, rank, size, gpu, config)?),
            config,
        )?;
        comm.connect_gpu(gpu)?;
        Ok(comm)
    }
}

/// A collective that checks that the ranks' settings agree. Returns a hash of each rank's host.
fn compare_settings(
    channel: &mut ControlChannel,
    route_settings: &RouteSettings,
    version: &str,
    host_identity: &str,
) -> Result<Vec<u64>> {
    let mut settings = vec![
        ("the halfwire version".into(), version.into()),
        (
            "the size of messages".into(),
            channel.endpoint.traits.message_bytes.to_string(),
        ),
    ];
    for (operation, setting) in GpuOperation::ALL.iter().zip(route_settings) {
        settings.push((
            format!("the GPU route of {}", operation.name()),
            setting.route.to_string(),
        ));
    }
    channel.check_all_ranks(
        START_UP,
        &|_| Signature::of_settings(START_UP, &settings),
        xxh3_64(host_identity.as_bytes()),
    )
}

fn check_no_route_needs_mpi(route_settings: &RouteSettings, transport_name: &str) -> Result<()> {
    match route_settings
        .iter()
        .find(|setting| setting.route == Route::Mpi)
    {
        Some(setting) => Err(Error::Unavailable(format!(
            "{} asks for MPI, but this communicator runs over {transport_name}: start it with MPI, \
             or choose HOST",
            setting.source
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::tests::{create_error_state, run_on_ranks};

    #[test]
    fn different_versions_are_a_mismatch_on_all_ranks() {
        run_on_ranks(2, |transport, rank| {
            let mut channel = ControlChannel::new(Box::new(transport), create_error_state(rank));
            let result = compare_settings(&mut channel, &Vec::new(), ["0.1.0", "0.2.0"][rank], "");
            let Err(Error::Mismatch(message)) = result else {
                panic!("rank {rank} got {result:?}");
            };
            assert!(message.contains("version: rank 0 has 0.1.0, rank 1 has 0.2.0"));
        });
    }
}
