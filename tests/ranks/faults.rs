//! Bad input, ranks that disagree, and ranks that never arrive.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use halfwire::Compression::{Bf16, Fp16};
use halfwire::{
    Accumulate, Communicator, Error, Operation, Policy, Reduce, Result, Route, compress, decompress,
};

use crate::common::*;

#[track_caller]
pub fn assert_error_contains(error: &Error, fragments: &[&str]) {
    let message = error.to_string();
    assert!(
        fragments.iter().all(|part| message.contains(part)),
        "{message}"
    );
}

/// A call on two tensors, which differs on the last rank, and fragments of the expected error.
pub type MismatchCase = (
    fn(&Communicator, [&mut BorrowedTensor<'_>; 2], bool) -> Result<()>,
    &'static [&'static str],
);

pub const MISMATCH_CASES: [MismatchCase; 8] = [
    (
        |comm, [a, b], is_last_rank| {
            comm.all_reduce(
                [("w", if is_last_rank { a } else { b })],
                Fp16,
                Reduce::MEAN,
            )
        },
        &["length of tensor \"w\"", "has 900000", "has 1000"],
    ),
    (
        |comm, [a, _], is_last_rank| {
            comm.all_reduce([a], if is_last_rank { Bf16 } else { Fp16 }, Reduce::MEAN)
        },
        &["format of tensor 0", "has fp16", "has bf16"],
    ),
    (
        |comm, [a, _], is_last_rank| {
            if is_last_rank {
                comm.barrier()
            } else {
                comm.all_reduce([a], Fp16, Reduce::MEAN)
            }
        },
        &["operation", "has barrier", "has all_reduce"],
    ),
    (
        |comm, [a, _], is_last_rank| {
            if is_last_rank {
                comm.broadcast([a], 0, Fp16)
            } else {
                comm.all_reduce([a], Fp16, Reduce::MEAN)
            }
        },
        &["has broadcast"],
    ),
    (
        |comm, [_, b], is_last_rank| comm.broadcast([b], usize::from(is_last_rank), Fp16),
        &["the root", "has 0", "has 1"],
    ),
    (
        |comm, both, is_last_rank| {
            comm.all_reduce(
                both.into_iter().skip(usize::from(is_last_rank)),
                Fp16,
                Reduce::SUM,
            )
        },
        &["number of tensors", "has 2", "has 1"],
    ),
    (
        |comm, [a, b], is_last_rank| {
            comm.all_reduce(
                if is_last_rank {
                    [("b", b), ("a", a)]
                } else {
                    [("a", a), ("b", b)]
                },
                Fp16,
                Reduce::SUM,
            )
        },
        &["name of tensor 0"],
    ),
    (
        |comm, [a, _], is_last_rank| {
            comm.all_reduce(
                [a],
                Fp16,
                if is_last_rank {
                    Reduce::SUM
                } else {
                    Reduce::MEAN
                },
            )
        },
        &["has mean", "has sum"],
    ),
];

/// Makes a valid call and then the mismatched one. Every rank must fail, with its data unchanged.
pub fn run_mismatch_case(
    comm: &Communicator,
    device: &TestDevice,
    (call, fragments): MismatchCase,
) {
    let inputs = [1000, 900_000].map(|len| generate_gaussian(comm.rank(), len, 1.0));
    let mut values = inputs.each_ref().map(|input| device.upload(input));
    comm.all_reduce([&mut device.upload(&[1.0]).borrow()], Fp16, Reduce::MEAN)
        .unwrap();
    let result = call(
        comm,
        values.each_mut().map(TestTensor::borrow).each_mut(),
        comm.rank() == comm.size() - 1,
    );
    let error = result.and_then(|()| comm.wait()).unwrap_err();
    assert!(matches!(error, Error::Mismatch(_)), "{error}");
    assert_error_contains(&error, fragments);
    assert!(values.each_ref().map(TestTensor::download) == inputs);
    assert_eq!(comm.barrier(), Err(error));
}

#[test]
fn signature_mismatch_fails_on_all_ranks_and_leaves_the_data() {
    for case in MISMATCH_CASES {
        for hosts in [&[0, 0][..], &[0, 0, 0], &[0, 0, 1, 1]] {
            run_on_hosts(hosts, |comm| {
                run_mismatch_case(comm, &TestDevice::CPU, case)
            });
        }
    }
}

/// Ranks on one host communicate through shared memory, and others by messages.
fn run_with_and_without_shared_memory(size: usize, body: impl Fn(&Communicator) + Sync) {
    run_on_threads(size, &body);
    run_on_hosts(&Vec::from_iter(0..size), &body);
}

#[test]
fn mismatched_message_fails_on_both_ranks() {
    run_with_and_without_shared_memory(2, |comm| {
        let error = match comm.rank() {
            0 => comm.send([&[1.0f32; 4]], 1, Fp16),
            _ => comm.recv([&mut [0.0f32; 5]], 0, Fp16),
        };
        assert_error_contains(
            &error.unwrap_err(),
            &["sent from rank 0 to rank 1: rank 0 has 4, rank 1 has 5"],
        );
    });
}

#[test]
fn one_mismatched_edge_of_a_ring_fails_on_all_ranks() {
    let barrier = Barrier::new(4);
    run_with_and_without_shared_memory(4, |comm| {
        let (rank, mut halo) = (comm.rank(), [0.0f32; 5]);
        let result = comm.group(|group| {
            group.send([&[1.0f32; 4]], (rank + 1) % 4, Fp16)?;
            group.recv(
                [&mut halo[..4 + usize::from(rank == 1)]],
                (rank + 3) % 4,
                Fp16,
            )
        });
        // On one host the other ranks may get their halos all the same.
        let on_one_host = comm.local_rank() == rank;
        assert!(result.is_err() || rank >= 2 && on_one_host && halo[..4] == [1.0; 4]);
        let result = result.and_then(|()| comm.barrier());
        barrier.wait();
        match result.unwrap_err() {
            Error::Mismatch(_) => assert!(rank < 2),
            error => assert!(rank >= 2 && matches!(error, Error::Peer(_)), "{error}"),
        }
    });
}

#[test]
fn a_mismatch_in_the_last_of_many_tensors_shows_both_values() {
    run_on_threads(2, |comm| {
        let mut tensors = vec![vec![0.0f32]; 100_000];
        tensors[99_999].resize(7 + comm.rank(), 0.0);
        assert_error_contains(
            &comm
                .all_reduce(&mut tensors, Fp16, Reduce::SUM)
                .unwrap_err(),
            &["length of tensor 99999: rank 0 has 7, rank 1 has 8"],
        );
    });
}

#[test]
fn routes_must_agree_and_be_possible() {
    let differing = Communicator::threads_with(2, |rank| {
        create_config().gpu_operations([Route::Nccl, Route::Host][rank])
    });
    assert_error_contains(
        &differing.unwrap_err(),
        &["route of all_reduce: rank 0 has NCCL, rank 1 has HOST"],
    );
    let impossible = Communicator::threads(2, &create_config().gpu_operations(Route::Mpi));
    assert_error_contains(&impossible.unwrap_err(), &["asks for MPI", "threads"]);
}

#[test]
fn a_timeout_names_the_missing_rank() {
    let (ranks, barrier) = (
        Communicator::threads(3, &create_config().timeout(Duration::from_secs(1))),
        Barrier::new(3),
    );
    run_on_each(ranks.unwrap(), |comm| {
        if comm.rank() != 1 {
            let mut values = [1.0f32; 9];
            let error = comm
                .all_reduce([&mut values], Fp16, Reduce::SUM)
                .unwrap_err();
            assert!(matches!(error, Error::Timeout(_)) && values == [1.0; 9]);
            assert_error_contains(&error, &["all_reduce", "for rank 1"]);
        }
        barrier.wait();
    });
}

#[test]
fn exited_rank_is_a_peer_error_even_for_work_in_flight() {
    run_with_and_without_shared_memory(2, |comm| {
        if comm.rank() == 0 {
            let mut values = [1.0f32; 9];
            let result = comm.scope(|scope| {
                scope.start(Operation::all_reduce([&mut values], Fp16, Reduce::SUM)?)
            });
            assert!(matches!(result, Err(Error::Peer(message)) if message.contains("lost rank 1")));
        }
    });
}

#[test]
fn an_interrupt_ends_a_wait() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let ranks = Communicator::threads(
        2,
        &create_config().interrupt(|| IS_INTERRUPTED.load(SeqCst)),
    )
    .unwrap();
    IS_INTERRUPTED.store(true, SeqCst);
    assert!(matches!(ranks[0].barrier(), Err(Error::Aborted(_))));
    assert_eq!(ranks[0].close(), Ok(()));
    assert_eq!(ranks[0].barrier(), Err(Error::Closed));
}

#[test]
fn a_panic_in_the_interrupt_function_ends_the_wait_too() {
    let ranks = Communicator::threads(2, &create_config().interrupt(|| panic!("on purpose"))).err();
    assert!(matches!(ranks, Some(Error::Aborted(_) | Error::Peer(_))));
}

#[test]
fn bad_arguments_leave_the_communicator_usable() {
    run_on_threads(2, |comm| {
        let mut values = [1.0f32; 4];
        let mut policy = Policy::new(Fp16);
        policy.set("*.bais", Bf16).unwrap();
        let cases: [(Result<()>, &[&str]); 9] = [
            (
                comm.all_reduce([("w", &values)], Fp16, Reduce::SUM),
                &["\"w\" is read-only"],
            ),
            (
                comm.all_reduce([("fc.bias", &mut values)], &policy, Reduce::SUM),
                &["*.bais", "fc.bias"],
            ),
            (
                comm.all_reduce([&mut values], &policy, Reduce::SUM),
                &["tensor 0 has none"],
            ),
            (
                comm.all_reduce([&mut values], &[Fp16, Bf16], Reduce::SUM),
                &["2 formats for 1"],
            ),
            (
                comm.all_reduce([&mut [1i32]], Fp16, Reduce::MEAN),
                &["int32", "sum"],
            ),
            (
                comm.all_reduce(
                    [&mut values],
                    Fp16,
                    Reduce::SUM.accumulate(Accumulate::Wire),
                ),
                &["NCCL"],
            ),
            (comm.broadcast([&mut values], 2, Fp16), &["root is rank 2"]),
            (
                comm.send([&values], comm.rank(), Fp16),
                &["sends to itself"],
            ),
            (
                comm.reduce_scatter(&values, &mut [0.0f32; 3], Fp16, Reduce::SUM),
                &["3 values", "2 rows"],
            ),
        ];
        for (result, fragments) in cases {
            assert_error_contains(&result.unwrap_err(), fragments);
        }
        comm.all_reduce([&mut values], Fp16, Reduce::SUM).unwrap();
        assert_eq!(values, [2.0; 4]);
    });
}

#[test]
fn a_packed_buffer_fits_only_its_own_tensors() {
    let (packed, mut longer) = (compress([&[1.0f32; 4]], Fp16).unwrap(), [7.0f32; 400]);
    assert_error_contains(
        &decompress(&packed, [&mut longer]).unwrap_err(),
        &["length of tensor 0", "with 4", "has 400"],
    );
    assert_eq!(longer, [7.0; 400]);
}
