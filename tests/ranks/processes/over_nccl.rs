//! Ranks that have only an NCCL id.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use halfwire::Compression::Bf16;
use halfwire::{Accumulate, Config, GpuOperation, NcclId};

use super::*;
use crate::faults::MismatchCase;

/// Runs `body` on real NCCL ranks that share the first GPU. It is given a way to connect.
fn run_on_nccl(
    layouts: &[&str],
    body: impl FnOnce(&mut dyn FnMut(Config) -> Communicator, &[usize]),
) {
    try_run_on_nccl(layouts, |try_connect, hosts| {
        let mut connect = |config| {
            let comm = try_connect(config).unwrap();
            let (route, _) = comm.gpu_route(GpuOperation::AllReduce).unwrap();
            assert_eq!(route, Some(Route::Nccl));
            comm
        };
        body(&mut connect, hosts);
    });
}

fn try_run_on_nccl(
    layouts: &[&str],
    body: impl FnOnce(&mut dyn FnMut(Config) -> Result<Communicator, Error>, &[usize]),
) {
    let Some(hosts) = read_rank_hosts() else {
        for hosts in layouts {
            let directory = tempfile::tempdir().unwrap();
            let start = |rank: usize| {
                let mut command = add_rank_arguments(create_timeout_command(), hosts);
                // NCCL rejects two ranks on one GPU, unless their host ids differ.
                command.envs([
                    ("NCCL_HOSTID", &*rank.to_string()),
                    ("NCCL_SOCKET_IFNAME", "lo"),
                    ("NCCL_IB_DISABLE", "1"),
                ]);
                command
                    .env("HALFWIRE_TEST_IDS", directory.path())
                    .spawn()
                    .unwrap()
            };
            let ranks: Vec<_> = (0..hosts.len()).map(start).collect();
            let failures = ranks
                .into_iter()
                .map(|mut rank| rank.wait().unwrap())
                .filter(|status| !status.success());
            assert_eq!(failures.count(), 0, "on hosts {hosts}");
        }
        return;
    };
    let rank: usize = env::var("NCCL_HOSTID").unwrap().parse().unwrap();
    let mut files =
        (0..).map(|count| format!("{}/{count}", env::var("HALFWIRE_TEST_IDS").unwrap()));
    let mut connect = |config: Config| {
        let file = files.next().unwrap();
        if rank == 0 {
            fs::write(&file, NcclId::new().unwrap().0).unwrap();
        }
        let start = Instant::now();
        let id = loop {
            assert!(
                start.elapsed().as_secs() < 30,
                "rank 0 has not written an id"
            );
            match fs::read(&file).map(<[u8; 128]>::try_from) {
                Ok(Ok(id)) => break NcclId(id),
                _ => thread::sleep(Duration::from_millis(5)),
            }
        };
        let config = config.host(hosts[rank].to_string());
        Communicator::from_nccl(id, rank, hosts.len(), 0, &config)
    };
    body(&mut connect, &hosts);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_ranks_match_the_cpu_bitwise() {
    run_on_nccl(&["00", "001", "0011", "00011"], |connect, hosts| {
        let comm = connect(create_config());
        suite::run_against_threads(&comm, &TestDevice::gpu(), hosts);
        assert_eq!(
            comm.all_gather(&[comm.rank() as u8], Fp16).unwrap(),
            (0..hosts.len() as u8).collect::<Vec<_>>()
        );
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_sums_on_the_wire_are_accurate_at_any_magnitude() {
    run_on_nccl(&["00000000"], |connect, hosts| {
        let (comm, device) = (connect(create_config()), TestDevice::gpu());
        // At 0.6, ranks often choose different scales for a block.
        for (magnitude, len, format, bound) in [
            (1e-30, 100_001, Fp16, 6e-4),
            (1e-6, 300_001, Fp16, 6e-4),
            (0.6, 100_001, Fp16, 6e-4),
            (0.6, 300_001, Fp16, 6e-4),
            (1e5, 100_001, Fp16, 6e-4),
            (1e30, 100_001, Fp16, 6e-4),
            (1.0, 100_001, Bf16, 4.5e-3),
        ] {
            let inputs: Vec<_> = (0..hosts.len())
                .map(|rank| generate_gaussian(rank, len, magnitude))
                .collect();
            let mut values = device.upload(&inputs[comm.rank()]);
            let reduce = Reduce::MEAN.accumulate(if format == Fp16 {
                Accumulate::Auto
            } else {
                Accumulate::Wire
            });
            comm.all_reduce([&mut values.borrow()], format, reduce)
                .unwrap();
            let error = compute_error_of_mean(&values.download(), &inputs);
            if comm.rank() == 0 {
                println!("{format} on the wire at magnitude {magnitude:e}: {error:.3e}");
            }
            // Summing in f32 would stay under half of the bound.
            assert!((0.55 * bound..=bound).contains(&error));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_mismatches_and_timeouts_are_errors() {
    run_on_nccl(&["00"], |connect, _| {
        let device = TestDevice::gpu();
        MISMATCH_CASES[..4]
            .iter()
            .for_each(|&case| run_mismatch_case(&connect(create_config()), &device, case));
        // There is no asynchronous control channel here, so the check on NCCL must detect these too.
        let against_send: MismatchCase = (
            |comm, [a, _], is_last_rank| {
                if is_last_rank {
                    comm.send([a], 0, Fp16)
                } else {
                    comm.all_reduce([a], Fp16, Reduce::MEAN)
                }
            },
            &["has all_reduce", "has send or recv"],
        );
        let against_cpu: MismatchCase = (
            |comm, [a, _], is_last_rank| {
                if is_last_rank {
                    comm.send([&[1.0f32; 1000]], 0, Fp16)
                } else {
                    comm.recv([a], 1, Fp16)
                }
            },
            &["has cuda", "has cpu"],
        );
        for case in [against_send, against_cpu] {
            run_mismatch_case(&connect(create_config()), &device, case);
        }
        // A barrier gets stuck in the communicator that carries host memory, and not only in the other.
        for barrier in [false, true] {
            let comm = connect(create_config().timeout(Duration::from_secs(4)));
            if comm.rank() == 1 {
                thread::sleep(Duration::from_secs(6));
                continue;
            }
            let (mut values, start) = (device.upload(&[1.0; 999]), Instant::now());
            let result = if barrier {
                comm.barrier()
            } else {
                comm.all_reduce([&mut values.borrow()], Fp16, Reduce::SUM)
            };
            assert!(matches!(
                result.and_then(|()| comm.wait()),
                Err(Error::Timeout(_))
            ));
            assert!(start.elapsed() < Duration::from_millis(5800));
            assert_eq!(values.download(), [1.0; 999]);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_send_against_collective_fails_on_all_ranks() {
    run_on_nccl(&["0011", "00011"], |connect, _| {
        for has_sent_before in [false, true] {
            // This synchronizes the ranks, so that the short timeout does not expire in start-up.
            drop(connect(create_config()));
            check_send_against_collective(
                &connect(create_config().timeout(SHORT_TIMEOUT)),
                has_sent_before,
            );
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_initialization_error_of_one_rank_fails_on_all() {
    /// Is polled while the first of the two communicators starts, which has read the variable.
    fn inject_initialization_error() -> bool {
        static CALL_COUNT: AtomicUsize = AtomicUsize::new(0);
        if CALL_COUNT.fetch_add(1, Relaxed) == 1 {
            // SAFETY: the variable exists, so this only replaces a pointer.
            unsafe { env::set_var("NCCL_COMM_BLOCKING", "0") };
        }
        false
    }
    try_run_on_nccl(&["00"], |connect, _| {
        // SAFETY: the test harness's other thread only waits.
        unsafe { env::set_var("NCCL_COMM_BLOCKING", "1") };
        let rank = connect(create_config()).unwrap().rank();
        let (config, start) = (
            create_config().timeout(Duration::from_secs(11)),
            Instant::now(),
        );
        if rank == 0 {
            return assert_error_contains(&connect(config).unwrap_err(), &["GPU set-up"]);
        }
        let error = connect(config.interrupt(inject_initialization_error)).unwrap_err();
        assert_error_contains(&error, &["on rank 1", "NCCL_COMM_BLOCKING=0"]);
        assert!(start.elapsed() < Duration::from_secs(10));
    });
}
