//! Errors against f64, and bytes on the wire.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use approx::assert_relative_eq;
use halfwire::Compression::{self, Bf16, Fp8, Fp16, Int4, Int8};
use halfwire::transport::{Incoming, Outgoing};
use halfwire::{Communicator, Reduce, Transport};

use crate::common::*;

const BOUNDS: [(Compression, f64); 5] = [
    (Fp16, 3.3e-4),
    (Bf16, 2.6e-3),
    (Int8, 9e-3),
    (Fp8, 4e-2),
    (Int4, 0.22),
];

fn all_reduce_mean(comm: &Communicator, input: &[f32], format: Compression) -> Vec<f32> {
    let mut values = input.to_vec();
    comm.all_reduce([&mut values], format, Reduce::MEAN)
        .unwrap();
    values
}

#[test]
fn errors_stay_within_bounds_at_any_rank_count_and_magnitude() {
    for ranks in [2, 3, 8, 64] {
        for magnitude in [1e-30, 1.0, 1e30] {
            let inputs: Vec<_> = (0..ranks)
                .map(|rank| generate_gaussian(rank, 1 << 16, magnitude))
                .collect();
            let results = run_on_threads(ranks, |comm| {
                BOUNDS.map(|(format, _)| all_reduce_mean(comm, &inputs[comm.rank()], format))
            });
            for (actual, (format, bound)) in results[0].iter().zip(BOUNDS) {
                let error = compute_error_of_mean(actual, &inputs);
                println!("{format} on {ranks} ranks at magnitude {magnitude:e}: {error:.3e}");
                assert!(
                    error <= bound,
                    "{format} on {ranks} ranks at magnitude {magnitude:e}: {error:e}"
                );
            }
        }
    }
}

#[test]
fn stats_and_reports_match_the_measured_bytes_and_errors() {
    let inputs: Vec<_> = (0..4)
        .map(|rank| generate_gaussian(rank, 1 << 18, 1.0))
        .collect();
    run_on_threads(4, |comm| {
        let input = &inputs[comm.rank()];
        let report = comm.measure([("w", input)], Int8).unwrap();
        for (format, bits) in [
            (Fp16, 16.03125),
            (Bf16, 16.0),
            (Int8, 8.5),
            (Fp8, 8.125),
            (Int4, 4.5),
        ] {
            let (before, actual, after) = (
                comm.stats(),
                all_reduce_mean(comm, input, format),
                comm.stats(),
            );
            let raw = (after.raw_bytes - before.raw_bytes) as f64;
            assert_eq!(raw, 1.5 * 4.0 * input.len() as f64);
            assert_eq!(
                (after.wire_bytes - before.wire_bytes) as f64 / raw,
                bits / 32.0
            );
            assert_relative_eq!(
                report.tensors()[0].error(format),
                compute_error_of_mean(&actual, &inputs),
                max_relative = 0.05
            );
        }
        let suggested = [0.5, 0.1, 1e-2, 3e-3, 1e-3, 1e-5]
            .map(|tolerance| report.suggest(tolerance).unwrap().get("w").unwrap());
        assert_eq!(suggested, [Int4, Int8, Int8, Fp16, Fp16, Compression::None]);
    });
}

#[test]
fn zeros_stay_and_non_finite_values_reach_every_rank_within_their_block() {
    run_on_threads(3, |comm| {
        for format in Compression::ALL {
            let mut input = generate_gaussian(comm.rank(), 2048, 1.0);
            input[..300].fill(0.0);
            input[[600, 1100, 1800][comm.rank()]] =
                [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][comm.rank()];
            let actual = all_reduce_mean(comm, &input, format);
            assert!(actual[..300].iter().all(|&value| value == 0.0));
            let block = match format {
                Int8 | Int4 => 32,
                Fp8 => 128,
                _ => 1,
            };
            for (index, value) in actual.iter().enumerate() {
                let is_non_finite = [600, 1100, 1800]
                    .iter()
                    .any(|bad| bad / block == index / block);
                assert_eq!(
                    value.is_finite(),
                    !is_non_finite,
                    "value {index} in {format}"
                );
            }
        }
    });
}

#[test]
fn int4_keeps_a_small_coordinate_on_average_and_repeats_from_its_counter() {
    run_on_threads(2, |comm| {
        // A thirtieth of a step: rounding to nearest would always lose it.
        let input: Vec<_> = (0..2048)
            .map(|index| if index % 32 == 0 { 1.0 } else { 0.005 })
            .collect();
        let steps: Vec<_> = (0..400)
            .map(|_| all_reduce_mean(comm, &input, Int4))
            .collect();
        let small = steps
            .iter()
            .flat_map(|step| step.iter().skip(1).step_by(32));
        assert_relative_eq!(
            small.sum::<f32>() / (400.0 * 64.0),
            0.005,
            max_relative = 0.08
        );
        assert_ne!(steps[7], steps[8]);
        comm.set_rounding_counter(7).unwrap();
        assert_eq!(all_reduce_mean(comm, &input, Int4), steps[7]);
    });
}

#[test]
fn int4_solves_badly_scaled_least_squares() {
    const ROWS: usize = 128;
    let scales: Vec<_> = (0..32)
        .map(|column| 10f32.powf(-(column as f32) / 15.0))
        .collect();
    let truth = generate_gaussian(99, 32, 1.0);
    run_on_threads(2, |comm| {
        let features = generate_gaussian(comm.rank(), ROWS * 32, 1.0);
        let mut weights = [0.0f32; 32];
        for _ in 0..3000 {
            let mut gradient = [0.0f32; 32];
            for row in features.chunks(32) {
                let residual: f32 = (0..32)
                    .map(|c| row[c] * scales[c] * (weights[c] - truth[c]))
                    .sum();
                (0..32).for_each(|c| gradient[c] += residual * row[c] * scales[c] / ROWS as f32);
            }
            comm.all_reduce([&mut gradient], Int4, Reduce::MEAN)
                .unwrap();
            (0..32).for_each(|c| weights[c] -= 0.02 * gradient[c] / scales[c].powi(2));
        }
        assert_relative_eq!(weights[..], truth[..], epsilon = 1e-2);
    });
}

/// The sender, the tag and the bytes.
type ChannelMessage = (usize, u8, Vec<u8>);

/// A trainer's own transport: copies through channels, and counts the bytes between hosts of 8.
struct ChannelTransport {
    rank: usize,
    senders: Arc<[mpsc::Sender<ChannelMessage>]>,
    receiver: mpsc::Receiver<ChannelMessage>,
    unmatched_messages: Vec<ChannelMessage>,
    pending_receives: Vec<Incoming>,
    inter_host_bytes: Arc<AtomicUsize>,
}

impl Transport for ChannelTransport {
    fn name(&self) -> &str {
        "channels"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.senders.len()
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> halfwire::Result<()> {
        for send in sends {
            self.inter_host_bytes.fetch_add(
                send.len() * usize::from(send.peer() / 8 != self.rank / 8),
                Relaxed,
            );
            let _ = self.senders[send.peer()].send((self.rank, send.tag(), send.to_vec()));
            send.finish();
        }
        self.pending_receives.extend(receives);
        Ok(())
    }

    fn poll(&mut self) -> halfwire::Result<()> {
        self.unmatched_messages.extend(self.receiver.try_iter());
        for mut receive in std::mem::take(&mut self.pending_receives) {
            match self
                .unmatched_messages
                .iter()
                .position(|(from, tag, _)| (*from, *tag) == (receive.peer(), receive.tag()))
            {
                Some(index) => {
                    receive.copy_from_slice(&self.unmatched_messages.remove(index).2);
                    receive.finish();
                }
                None => self.pending_receives.push(receive),
            }
        }
        Ok(())
    }
}

#[test]
fn eight_hosts_of_eight_send_no_more_between_hosts_than_a_ring() {
    const LEN: usize = 1 << 20;
    let inputs: Vec<_> = (0..64)
        .map(|rank| generate_gaussian(rank, LEN, 1.0))
        .collect();
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..64).map(|_| mpsc::channel()).unzip();
    let (senders, inter_host_bytes): (Arc<[_]>, Arc<AtomicUsize>) =
        (senders.into(), Arc::default());
    let results: Vec<_> = std::thread::scope(|scope| {
        let start = |(rank, receiver): (usize, _)| {
            let (senders, inter_host_bytes, input) =
                (senders.clone(), inter_host_bytes.clone(), &inputs[rank]);
            let channels = ChannelTransport {
                rank,
                senders,
                receiver,
                unmatched_messages: Vec::new(),
                pending_receives: Vec::new(),
                inter_host_bytes,
            };
            let config = create_config().host(format!("host {}", rank / 8));
            scope.spawn(move || {
                all_reduce_mean(
                    &Communicator::from_transport(Box::new(channels), &config).unwrap(),
                    input,
                    Fp16,
                )
            })
        };
        let threads: Vec<_> = receivers.into_iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    // A ring crosses between hosts on eight links.
    let ring = 8.0 * 2.0 * 63.0 / 64.0 * (LEN as f64 * 16.03125 / 8.0);
    let (ratio, error) = (
        inter_host_bytes.load(Relaxed) as f64 / ring,
        compute_error_of_mean(&results[0], &inputs),
    );
    println!("{ratio:.3} of a ring's bytes between hosts, with an error of {error:.3e}");
    assert!((0.85..=1.05).contains(&ratio) && error <= 4e-4);
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn results_are_exact_with_many_ranks_and_many_tensors() {
    run_on_threads(256, |comm| {
        assert_eq!(
            all_reduce_mean(comm, &vec![comm.rank() as f32; 70_000], Fp16),
            vec![127.5; 70_000]
        )
    });
    run_on_threads(2, |comm| {
        let mut tensors: Vec<_> = (0..100_000)
            .map(|index| vec![(index % 100 + comm.rank()) as f32; index % 7])
            .collect();
        comm.all_reduce(&mut tensors, Fp16, Reduce::SUM).unwrap();
        assert!(
            tensors
                .iter()
                .enumerate()
                .all(|(index, actual)| *actual == vec![(index % 100 * 2 + 1) as f32; index % 7])
        );
    });
}

#[test]
fn integers_halves_and_doubles_are_reduced_exactly() {
    use halfwire::Tensor;
    use halfwire::half::{bf16, f16};
    for hosts in [&[0, 0, 0][..], &[0, 0, 1]] {
        run_on_hosts(hosts, |comm| {
            let rank = comm.rank();
            let (mut long, mut byte) = (vec![(1i64 << 60) + rank as i64; 300], vec![200u8; 5]);
            comm.all_reduce(
                [Tensor::from(&mut long), (&mut byte).into()],
                Int4,
                Reduce::SUM,
            )
            .unwrap();
            assert_eq!((long, byte), (vec![(3 << 60) + 3; 300], vec![88; 5]));

            // Neither sum would survive being added in its own type.
            let mut half = vec![f16::from_f32(60_000.0); 300];
            let mut bfloat = vec![bf16::from_f32([1.0, 1.0, 382.0][rank]); 300];
            let mut double = vec![1.0 + 3e-12 * rank as f64; 300];
            let tensors = [
                Tensor::from(&mut half),
                (&mut bfloat).into(),
                (&mut double).into(),
            ];
            comm.all_reduce(tensors, Fp16, Reduce::MEAN).unwrap();
            assert_eq!(
                (half[299].to_f32(), bfloat[299].to_f32()),
                (60_000.0, 128.0)
            );
            assert_relative_eq!(double[299], 1.0 + 3e-12, max_relative = 1e-15);
            assert_eq!(
                comm.all_gather(&vec![rank as u16; rank], Int8).unwrap(),
                [1, 2, 2]
            );
        });
    }
}
