//! The suite and the mismatch cases on real processes. Each test starts itself again as every rank.

#[cfg(feature = "mpi")]
mod over_mpi;
mod over_nccl;

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use halfwire::Compression::Fp16;
use halfwire::{Communicator, Error, Reduce, Route};

use crate::common::*;
use crate::faults::{MISMATCH_CASES, assert_error_contains, run_mismatch_case};
use crate::suite;

/// Holds the ranks' hosts, one digit for each, in a process that is a rank.
const HOSTS: &str = "HALFWIRE_TEST_HOSTS";

fn read_rank_hosts() -> Option<Vec<usize>> {
    Some(env::var(HOSTS).ok()?.bytes().map(usize::from).collect())
}

/// Adds the running test to `command`.
fn add_rank_arguments(mut command: Command, hosts: &str) -> Command {
    let test = thread::current().name().unwrap().to_owned();
    command.arg(env::current_exe().unwrap()).args([
        "--exact",
        &test,
        "--include-ignored",
        "--nocapture",
    ]);
    command.env(HOSTS, hosts);
    command
}

fn create_timeout_command() -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "150"]);
    command
}

/// The timeout of `check_send_against_collective`, if it is expected to expire.
const SHORT_TIMEOUT: Duration = Duration::from_secs(8);

/// The last rank sends to one of the others, which reduce. Without an asynchronous control channel, up
/// to four ranks detect that as a mismatch, and more time out.
fn check_send_against_collective(comm: &Communicator, has_sent_before: bool) {
    let sender = comm.size() - 1;
    let receiver = sender.min(2) - 1;
    let mut values = TestDevice::gpu().upload(&[1.0; 999]);
    comm.connect_gpu(0).unwrap();
    if has_sent_before && comm.rank() == sender {
        comm.send([&mut values.borrow()], receiver, Fp16).unwrap();
    } else if has_sent_before && comm.rank() == receiver {
        comm.recv([&mut values.borrow()], sender, Fp16).unwrap();
    }
    comm.barrier().unwrap();
    let start_time = Instant::now();
    let result = if comm.rank() == sender {
        comm.send([&mut values.borrow()], receiver, Fp16)
    } else {
        comm.all_reduce([&mut values.borrow()], Fp16, Reduce::SUM)
    };
    let error = result.and_then(|()| comm.wait()).unwrap_err();
    if comm.size() <= 2 {
        assert!(matches!(error, Error::Mismatch(_)), "{error}");
        assert_error_contains(&error, &["has all_reduce", "has send or recv"]);
        assert!(start_time.elapsed() < Duration::from_secs(2));
    } else if comm.size() <= 4 && [sender, receiver].contains(&comm.rank()) {
        assert!(matches!(error, Error::Mismatch(_)), "{error}");
    } else {
        assert!(
            matches!(
                error,
                Error::Timeout(_) | Error::Peer(_) | Error::Mismatch(_)
            ),
            "{error}"
        );
        assert!(start_time.elapsed() < SHORT_TIMEOUT + Duration::from_secs(4));
    }
    assert_eq!(values.download(), [1.0; 999]);
}
