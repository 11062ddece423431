//! Trains a small model on four thread ranks: `cargo run --release --example train [FORMAT]`.
//!
//! With a GPU, the gradients are compressed and summed there.

mod model;

use std::error::Error;
use std::sync::Arc;

use halfwire::cudarc::driver::{CudaContext, CudaStream};
use halfwire::{Communicator, Compression, Config, Policy, Reduce, Route};
use model::{Data, NAMES, Tensors};

type AnyResult<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const RANKS: usize = 4;
const STEPS: usize = 300;

fn main() -> AnyResult {
    let format = std::env::args()
        .nth(1)
        .map_or(Ok(Compression::Fp16), |name| name.parse())?;
    let mut policy = Policy::new(format);
    policy.set("*.bias", Compression::None)?;

    let diagnosis = halfwire::diagnose(&Config::default());
    let gpu = match (diagnosis.gpus.first(), diagnosis.nvrtc) {
        (Some(name), Ok(_)) => Some((name, CudaContext::new(0)?)),
        (Some(name), Err(error)) => {
            println!("Not using the {name}: {error}");
            None
        }
        (None, _) => None,
    };
    let device = gpu.as_ref().map_or(diagnosis.simd, |(name, _)| name);
    println!("{RANKS} thread ranks, {format} gradients, {device} kernels");

    // NCCL needs a GPU for each rank, so these ranks go through the host.
    let ranks = Communicator::threads(RANKS, &Config::default().gpu_operations(Route::Host))?;
    std::thread::scope(|scope| {
        let start = |comm| {
            let (policy, stream) = (&policy, gpu.as_ref().map(|(_, gpu)| gpu.new_stream()));
            scope.spawn(move || train(comm, policy, stream.transpose()?))
        };
        let threads: Vec<_> = ranks.into_iter().map(start).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

fn train(comm: Communicator, policy: &Policy, stream: Option<Arc<CudaStream>>) -> AnyResult {
    let mut model = model::initialize_weights(comm.rank() as u64);
    let mut data = Data::of_rank(comm.rank());
    comm.broadcast(&mut model, 0, Compression::None)?;
    let (mut wire_bytes, mut raw_bytes) = (0, 0);
    for step in 0..=STEPS {
        let (loss, mut gradients) = data.backward(&model);
        let (mut exact, before) = (gradients.clone(), comm.stats());
        average_gradients(&comm, &mut gradients, policy, stream.as_ref())?;
        wire_bytes += comm.stats().wire_bytes - before.wire_bytes;
        raw_bytes += comm.stats().raw_bytes - before.raw_bytes;
        model::step(&mut model, &gradients);

        if step % 50 == 0 {
            let mut loss = vec![loss];
            comm.all_reduce(
                exact.iter_mut().chain([&mut loss]),
                Compression::None,
                Reduce::MEAN,
            )?;
            if comm.rank() == 0 {
                let error = compute_relative_error(&gradients, &exact);
                println!(
                    "step {step:3}  loss {:.4}  gradient error {error:.1e}",
                    loss[0]
                );
            }
        }
    }
    if comm.rank() == 0 {
        let saved = 100.0 * (1.0 - wire_bytes as f64 / raw_bytes as f64);
        println!(
            "each rank sent {wire_bytes} bytes of gradients instead of {raw_bytes}: {saved:.1}% saved"
        );
    }
    Ok(())
}

fn average_gradients(
    comm: &Communicator,
    gradients: &mut Tensors,
    policy: &Policy,
    stream: Option<&Arc<CudaStream>>,
) -> AnyResult {
    let Some(stream) = stream else {
        return Ok(comm.all_reduce(NAMES.into_iter().zip(gradients), policy, Reduce::MEAN)?);
    };
    let copies = gradients.iter().map(|gradient| stream.clone_htod(gradient));
    let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
    comm.all_reduce(NAMES.into_iter().zip(&mut copies), policy, Reduce::MEAN)?;
    for (copy, gradient) in copies.iter().zip(gradients) {
        stream.memcpy_dtoh(copy, gradient)?;
    }
    Ok(stream.synchronize()?)
}

fn compute_relative_error(actual: &Tensors, exact: &Tensors) -> f32 {
    let pairs = actual.iter().flatten().zip(exact.iter().flatten());
    let error: f32 = pairs.map(|(a, b)| (a - b).powi(2)).sum();
    (error
        / exact
            .iter()
            .flatten()
            .map(|value| value * value)
            .sum::<f32>())
    .sqrt()
}
