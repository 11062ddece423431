//! Times a CPU allreduce beside MPI's own in f32. Start it under `mpiexec`.
//!
//! Each time is the slowest rank's median, and the schemes alternate. Arguments are sizes in KiB.
//! One pass that scales the values in place is timed too, as the memory's limit.

use std::hint::black_box;
use std::time::Instant;

use halfwire::mpi::collective::SystemOperation;
use halfwire::mpi::topology::SimpleCommunicator;
use halfwire::mpi::traits::{AsRaw, CommunicatorCollectives};
use halfwire::mpi::{self, ffi};
use halfwire::{Communicator, Compression, Config, Reduce};
use rand::prelude::*;
use rand_distr::StandardNormal;

/// Each scheme, with the relative error that its result must stay within. MPI's own is first.
const SCHEMES: [(Option<Compression>, f64); 7] = [
    (None, 1e-6),
    (Some(Compression::None), 1e-6),
    (Some(Compression::Fp16), 4e-4),
    (Some(Compression::Bf16), 3e-3),
    (Some(Compression::Int8), 1e-2),
    (Some(Compression::Fp8), 5e-2),
    (Some(Compression::Int4), 0.25),
];

fn main() -> halfwire::Result<()> {
    let universe = mpi::initialize().expect("MPI starts once");
    let world = universe.world();
    let comm = Communicator::from_mpi(&world, &Config::default())?;
    let open_mpi = mpi::environment::library_version().is_ok_and(|name| name.starts_with("Open"));
    let in_place = if open_mpi { 1 } else { usize::MAX };
    let mut sizes: Vec<usize> = std::env::args()
        .filter_map(|size| size.parse().ok())
        .collect();
    if sizes.is_empty() {
        sizes = vec![4, 16, 64, 256, 1 << 10, 25 << 10, 256 << 10];
    }
    if comm.rank() == 0 {
        println!("{} ranks; microseconds, and speed against MPI", comm.size());
    }
    for kib in sizes {
        let samples = SmallRng::seed_from_u64(comm.rank() as u64).sample_iter(StandardNormal);
        let input: Vec<f32> = samples.take(kib * 256).collect();
        let (mut values, mut exact) = (input.clone(), input.clone());
        world.all_reduce_into(&input[..], &mut exact[..], SystemOperation::sum());

        let mut times: [Vec<f64>; SCHEMES.len() + 1] = Default::default();
        for repeat in 0..(2_000_000 / kib).clamp(9, 301) {
            let [schemes @ .., pass] = &mut times;
            values.copy_from_slice(&input);
            pass.push(measure_microseconds(&world, || {
                black_box(&mut values)
                    .iter_mut()
                    .for_each(|value| *value *= 2.0);
                Ok(())
            })?);
            for ((format, bound), times) in SCHEMES.into_iter().zip(schemes) {
                values.copy_from_slice(&input);
                times.push(measure_microseconds(&world, || {
                    match format {
                        Some(format) => comm.all_reduce([&mut values], format, Reduce::SUM)?,
                        None => sum_in_place(&world, &mut values, in_place),
                    }
                    Ok(())
                })?);
                assert!(
                    repeat > 0 || compute_relative_error(&values, &exact) <= bound,
                    "{format:?} is wrong"
                );
            }
        }
        let medians = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        let mut slowest = medians;
        world.all_reduce_into(&medians[..], &mut slowest[..], SystemOperation::max());
        if comm.rank() == 0 {
            print!("{kib:>7} KiB  MPI {:8.1}", slowest[0]);
            for (format, time) in Compression::ALL.iter().zip(&slowest[1..]) {
                print!("  {format} {time:8.1} {:4.2}x", slowest[0] / time);
            }
            println!("  one pass {:8.1}", slowest[SCHEMES.len()]);
        }
    }
    Ok(())
}

/// Microseconds, from a start that all ranks share.
fn measure_microseconds(
    world: &SimpleCommunicator,
    call: impl FnOnce() -> halfwire::Result<()>,
) -> halfwire::Result<f64> {
    world.barrier();
    let start = Instant::now();
    call().map(|()| start.elapsed().as_secs_f64() * 1e6)
}

/// The `mpi` crate has no allreduce in place, which is what halfwire's is compared with.
fn sum_in_place(world: &SimpleCommunicator, values: &mut [f32], in_place: usize) {
    let (buffer, count) = (values.as_mut_ptr().cast(), values.len() as i32);
    // SAFETY: the buffer has `count` floats, and `in_place` is this MPI's `MPI_IN_PLACE`.
    unsafe {
        ffi::MPI_Allreduce(
            in_place as _,
            buffer,
            count,
            ffi::RSMPI_FLOAT,
            ffi::RSMPI_SUM,
            world.as_raw(),
        )
    };
}

fn compute_relative_error(actual: &[f32], exact: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let error: f64 = actual.iter().zip(exact).map(|(a, b)| square(a - b)).sum();
    (error / exact.iter().map(|&value| square(value)).sum::<f64>()).sqrt()
}
