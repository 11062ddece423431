//! One suite of every operation, for any communicator and device.
//!
//! Results are checked against the documented formulas. They are also returned, so that other
//! transports and the GPU can be compared with the bits of thread ranks, int4's included.

use std::sync::LazyLock;

use halfwire::{Accumulate, Communicator, Compression, Operation, Reduce};

use crate::common::{TestDevice, TestTensor, generate_heavy_tailed, round, run_on_hosts, to_bits};

const LENS: [usize; 8] = [0, 1, 3, 255, 256, 257, 4099, 70_001];

/// More than all of a host communicator's scratch holds in a few chunks.
const LONG_LEN: usize = 1_500_003;

struct Suite<'a> {
    comm: &'a Communicator,
    device: &'a TestDevice,
    hosts: &'a [usize],
    results: Vec<Vec<u32>>,
}

fn generate_input(rank: usize, len: usize) -> Vec<f32> {
    static POOL: LazyLock<Vec<f32>> =
        LazyLock::new(|| generate_heavy_tailed(1, LONG_LEN + 100_000));
    POOL[rank * 10_007 + len % 1000..][..len].to_vec()
}

fn add_vectors(terms: impl Iterator<Item = Vec<f32>>) -> Vec<f32> {
    let add =
        |total: Vec<f32>, term: Vec<f32>| total.iter().zip(term).map(|(a, b)| a + b).collect();
    terms.reduce(add).unwrap()
}

impl Suite<'_> {
    fn round(&self, format: Compression, values: &[f32]) -> Vec<f32> {
        round(
            if self.comm.size() == 1 {
                Compression::None
            } else {
                format
            },
            values,
        )
    }

    /// The f32 sum of the ranks' rounded values, host by host where there are two levels.
    fn sum(&self, format: Compression, input: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
        let ranks = 0..self.hosts.len();
        let mut hosts: Vec<_> = ranks
            .clone()
            .filter(|&r| !self.hosts[..r].contains(&self.hosts[r]))
            .collect();
        let rounded = |rank| self.round(format, &input(rank));
        if hosts.len() == 1 || hosts.len() == self.hosts.len() {
            return add_vectors(ranks.map(rounded));
        }
        let partial = |first: usize| {
            add_vectors(
                ranks
                    .clone()
                    .filter(|&r| self.hosts[r] == self.hosts[first])
                    .map(rounded),
            )
        };
        add_vectors(
            hosts
                .drain(..)
                .map(|first| self.round(format, &partial(first))),
        )
    }

    fn check(
        &mut self,
        operation_name: &str,
        format: Compression,
        actual: &TestTensor,
        expected: impl FnOnce(&Self) -> Vec<f32>,
    ) {
        let (actual, expected) = (actual.download(), expected(self));
        let context = format!(
            "{operation_name} of {} values in {format} on {:?}",
            expected.len(),
            self.comm
        );
        if format == Compression::Int4 {
            // The random numbers differ from those of `compress`, so only the magnitude of the error is known.
            let norm =
                |values: &mut dyn Iterator<Item = f32>| values.map(|v| v * v).sum::<f32>().sqrt();
            let error = norm(&mut actual.iter().zip(&expected).map(|(a, b)| a - b));
            assert!(
                actual.len() < 200 || error < 0.7 * norm(&mut expected.iter().copied()),
                "{context}"
            );
        } else {
            assert!(to_bits(&actual) == to_bits(&expected), "{context}");
        }
        self.results.push(to_bits(&actual));
    }

    fn all_reduce(&mut self, tensors: &[(usize, Compression)], is_blocking: bool) {
        let (comm, size) = (self.comm, self.comm.size() as f32);
        let mut values: Vec<_> = tensors
            .iter()
            .map(|&(len, _)| self.device.upload(&generate_input(comm.rank(), len)))
            .collect();
        let formats: Vec<_> = tensors.iter().map(|&(_, format)| format).collect();
        let mut borrowed: Vec<_> = values.iter_mut().map(TestTensor::borrow).collect();
        let reduce = Reduce::MEAN.scale(0.3).accumulate(Accumulate::F32);
        if is_blocking {
            comm.all_reduce(&mut borrowed, &formats[..], reduce)
                .unwrap();
        } else {
            let mut each = borrowed.iter_mut().zip(&formats);
            let result = comm.scope(|scope| {
                each.try_for_each(|(tensor, &format)| {
                    scope
                        .start(Operation::all_reduce([tensor], format, reduce.clone())?)
                        .map(drop)
                })
            });
            result.unwrap();
        }
        for (actual, &(len, format)) in values.iter().zip(tensors) {
            self.check("all_reduce", format, actual, |suite| {
                let sum = suite.sum(format, |rank| generate_input(rank, len));
                suite.round(
                    format,
                    &sum.iter()
                        .map(|total| total / size * 0.3)
                        .collect::<Vec<_>>(),
                )
            });
        }
    }

    fn reduce_scatter(&mut self, format: Compression, rows: usize, row_len: usize) {
        let (shard, len) = (self.comm.shard(rows), rows * row_len);
        let shard = shard.start * row_len..shard.end * row_len;
        let (mut inputs, mut outputs) = (
            self.device.upload(&generate_input(self.comm.rank(), len)),
            self.device.upload(&vec![f32::NAN; shard.len()]),
        );
        let mut borrowed = inputs.borrow();
        let with_rows = halfwire::Tensor::from(&mut borrowed)
            .with_row_len(row_len)
            .unwrap();
        self.comm
            .reduce_scatter(with_rows, &mut outputs.borrow(), format, Reduce::SUM)
            .unwrap();
        self.check("reduce_scatter", format, &outputs, |suite| {
            suite.sum(format, |rank| {
                generate_input(rank, len)[shard.clone()].to_vec()
            })
        });
    }

    fn all_gather(&mut self, format: Compression, len_of: impl Fn(usize) -> usize) {
        let rank = self.comm.rank();
        let mut inputs = self.device.upload(&generate_input(rank, len_of(rank)));
        let rows = self
            .comm
            .row_counts(&(&mut inputs.borrow()).into())
            .unwrap();
        let mut outputs = self.device.upload(&vec![f32::NAN; rows.iter().sum()]);
        self.comm
            .all_gather_into(&mut inputs.borrow(), &mut outputs.borrow(), &rows, format)
            .unwrap();
        self.check("all_gather", format, &outputs, |suite| {
            (0..suite.comm.size())
                .flat_map(|rank| suite.round(format, &generate_input(rank, len_of(rank))))
                .collect()
        });
    }

    fn broadcast(&mut self, format: Compression, len: usize, root: usize) {
        let mut values = self.device.upload(&generate_input(self.comm.rank(), len));
        self.comm
            .broadcast([&mut values.borrow()], root, format)
            .unwrap();
        self.check("broadcast", format, &values, |suite| {
            suite.round(format, &generate_input(root, len))
        });
    }

    /// Two messages to the next rank, one to the previous and one to itself, all sent first.
    fn ring(&mut self, format: Compression, len: usize) {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let hops = [(1, len), (1, 5), (size - 1, len / 2), (0, 300)];
        let mut sent = hops.map(|(_, len)| self.device.upload(&generate_input(rank, len)));
        let mut received = hops.map(|(_, len)| self.device.upload(&vec![f32::NAN; len]));
        let (mut inputs, mut outputs) = (
            sent.each_mut().map(TestTensor::borrow),
            received.each_mut().map(TestTensor::borrow),
        );
        let result = self.comm.group(|group| {
            (inputs.iter_mut().zip(hops)).try_for_each(|(tensor, (hop, _))| {
                group.send([tensor], (rank + hop) % size, format)
            })?;
            (outputs.iter_mut().zip(hops)).try_for_each(|(tensor, (hop, _))| {
                group.recv([tensor], (rank + size - hop) % size, format)
            })
        });
        result.unwrap();
        for (actual, (hop, len)) in received.iter().zip(hops) {
            self.check("a ring", format, actual, |suite| {
                suite.round(format, &generate_input((rank + size - hop) % size, len))
            });
        }
    }
}

/// Runs the suite on one rank of a communicator whose ranks are on `hosts`.
pub fn run(comm: &Communicator, device: &TestDevice, hosts: &[usize]) -> Vec<Vec<u32>> {
    let mut suite = Suite {
        comm,
        device,
        hosts,
        results: Vec::new(),
    };
    let mixed: Vec<_> = LENS
        .iter()
        .flat_map(|&len| Compression::ALL.map(|format| (len, format)))
        .collect();
    suite.all_reduce(&mixed, true);
    suite.all_reduce(&mixed[30..], false);
    suite.all_reduce(&[], true);
    suite.all_reduce(
        &[
            (LONG_LEN, Compression::Fp16),
            (LONG_LEN / 3, Compression::Int4),
        ],
        true,
    );
    for (index, format) in Compression::ALL.into_iter().enumerate() {
        let long = if index < 2 { LONG_LEN / 4 } else { 5000 };
        suite.all_reduce(&[(777, format)], true);
        suite.reduce_scatter(format, 2, 100);
        suite.reduce_scatter(format, long / 3, 9);
        suite.all_gather(format, |_| 1001);
        suite.all_gather(format, |rank| [long, 0, 37][rank % 3]);
        suite.broadcast(format, long, index % comm.size());
        suite.ring(format, long);
    }
    comm.barrier().unwrap();
    suite.results
}

/// Runs the suite on one rank, and compares its results with those of thread ranks on the CPU.
pub fn run_against_threads(comm: &Communicator, device: &TestDevice, hosts: &[usize]) {
    let results = run(comm, device, hosts);
    let expected =
        run_on_hosts(hosts, |comm| run(comm, &TestDevice::CPU, hosts)).swap_remove(comm.rank());
    let differing = results.iter().zip(&expected).position(|(a, b)| a != b);
    assert_eq!(
        differing, None,
        "a result of {comm:?} differs from the CPU's"
    );
}

const LAYOUTS: [&[usize]; 11] = [
    &[0],
    &[0; 2],
    &[0; 3],
    &[0; 4],
    &[0; 7],
    &[0, 1, 2],
    &[0, 0, 1, 1],
    &[0, 0, 1],
    &[5, 3, 5, 3, 9, 3, 3],
    &[0, 1, 1],
    &[0, 1],
];

#[test]
fn thread_ranks_follow_the_formulas() {
    for hosts in LAYOUTS {
        let results = run_on_hosts(hosts, |comm| run(comm, &TestDevice::CPU, hosts));
        // The first results are of allreduces.
        assert!(results.iter().all(|rank| rank[..68] == results[0][..68]));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_thread_ranks_match_the_cpu_bitwise() {
    for hosts in [LAYOUTS[0], LAYOUTS[1], LAYOUTS[2], LAYOUTS[7]] {
        run_on_hosts(hosts, |comm| {
            run_against_threads(comm, &TestDevice::gpu(), hosts)
        });
    }
}
