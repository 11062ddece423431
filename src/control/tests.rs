use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::ControlChannel;
use super::signature::Signature;
use crate::error::{Error, Result};
use crate::plan::call::{Call, OpType};
use crate::tensor::Device;
use crate::timeout::WaitSettings;
use crate::timeout::deadline::Deadline;
use crate::timeout::error_state::ErrorState;
use crate::transport::threads::ThreadTransport;
use crate::transport::{Incoming, Outgoing, Transport};

pub(crate) fn create_error_state(rank: usize) -> Arc<ErrorState> {
    let settings = WaitSettings {
        timeout: Duration::from_secs(20),
        ..WaitSettings::default()
    };
    Arc::new(ErrorState::new(rank, settings))
}

pub(crate) fn run_on_ranks(size: usize, body: impl Fn(ThreadTransport, usize) + Sync) {
    thread::scope(|scope| {
        for (transport, rank) in ThreadTransport::create_all(size).zip(0..) {
            let body = &body;
            scope.spawn(move || body(transport, rank));
        }
    });
}

/// A transport that, like NCCL behind a stuck kernel, can close only after the failure is recorded.
struct BlockingCloseTransport(ThreadTransport, Arc<ErrorState>);

impl Transport for BlockingCloseTransport {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> Result<()> {
        self.0.post(sends, receives)
    }

    fn close(&mut self, _: bool) {
        let failure = self.1.check().unwrap_err().to_string();
        assert!(failure.contains("rank 0 has 0, rank 1 has 1"), "{failure}");
    }
}

#[test]
fn mismatched_pair_records_the_detailed_error_before_closing() {
    run_on_ranks(2, |transport, rank| {
        let error_state = create_error_state(rank);
        let transport = BlockingCloseTransport(transport, error_state.clone());
        let mut channel = ControlChannel::new(Box::new(transport), error_state.clone());
        let call = create_call(OpType::Group(Vec::new()), rank as u64);
        let get_signature = |peer| Signature::of_call(&call, rank, peer);
        let error = match rank {
            0 => channel.explain_mismatch(vec![1], "test", &get_signature),
            _ => channel
                .check_all_ranks("test", &get_signature, 0)
                .unwrap_err(),
        };
        assert!(error_state.has_failed_with(&error));
        assert!(matches!(
            channel.endpoint.get_transport(),
            Err(Error::Closed)
        ));
    });
}

#[test]
fn stale_digest_of_a_failed_peer_is_a_peer_error() {
    let create_channel = |transport: ThreadTransport| {
        let error_state = create_error_state(transport.rank());
        ControlChannel::new(Box::new(transport), error_state)
    };
    for peer_closes in [false, true] {
        let mut channels: Vec<_> = ThreadTransport::create_all(2).map(create_channel).collect();
        channels[0].monitor_peers([1]);
        if peer_closes {
            channels[1].close(true);
        } else {
            channels[1].send_failure_notice();
        }
        let error = channels[0].explain_mismatch(vec![1], "test", &|_| Signature::default());
        assert!(
            matches!(&error, Error::Peer(message) if message.contains("rank 1")),
            "{error}"
        );
    }
}

#[test]
fn mismatch_is_explained_after_the_communicator_has_failed() {
    run_on_ranks(2, |transport, rank| {
        let error_state = create_error_state(rank);
        error_state.record(Error::Closed);
        let settings = [("the root".into(), (rank + 7).to_string())];
        let mut channel = ControlChannel::new(Box::new(transport), error_state);
        let error = channel.explain_mismatch(vec![1 - rank], "test", &|_| {
            Signature::of_settings("test", &settings)
        });
        assert!(
            error.to_string().contains("rank 0 has 7, rank 1 has 8"),
            "{error}"
        );
    });
}

#[test]
fn probe_sees_only_its_own_collective_and_leaves_the_header_for_the_check() {
    run_on_ranks(3, |transport, rank| {
        let error_state = create_error_state(rank);
        assert_probe_leaves_header(&mut ControlChannel::new(Box::new(transport), error_state));
    });
}

fn create_call(op_type: OpType, collective_index: u64) -> Call {
    Call {
        op_type,
        arguments: Vec::new(),
        device: Device::Cpu,
        collective_index,
        group_index: 0,
        seed: 0,
        sums_on_wire: false,
    }
}

/// Each of three ranks calls this. Rank 0 probes before each check.
pub(crate) fn assert_probe_leaves_header(channel: &mut ControlChannel) {
    let error_state = channel.error_state.clone();
    let rank = error_state.rank;
    for index in [7, 8] {
        let call = create_call(OpType::Barrier, index);
        if rank == 0 {
            let mut deadline = Deadline::start(&error_state, "test");
            while !channel.probe_peer_headers(&[1], index).unwrap() {
                deadline.check(Vec::new).unwrap();
            }
            assert!(!channel.probe_peer_headers(&[1], index - 1).unwrap());
        }
        let get_signature = |peer| Signature::of_call(&call, rank, peer);
        let payloads = channel.check_all_ranks("test", &get_signature, index + rank as u64);
        assert_eq!(payloads.unwrap(), [index, index + 1, index + 2]);
    }
}
