//! A cudarc training loop over NCCL that changes a tensor's format while it runs.
//!
//! Start it by MPI (with `--features mpi`), or by hand with a new file for sharing the NCCL id:
//!
//! ```sh
//! mpiexec -n 2 cuda_trainer
//! cuda_trainer 0 2 run-1.id & cuda_trainer 1 2 run-1.id
//! ```

use std::error::Error;
use std::time::Duration;
use std::{fs, thread};

use halfwire::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use halfwire::cudarc::nvrtc::compile_ptx;
use halfwire::{Communicator, Compression, Config, NcclId, Policy, Reduce};

type AnyResult<T = ()> = Result<T, Box<dyn Error>>;

const LEN: usize = 1 << 20;

/// Each output is `weight * x + bias` of an input of its own, and should be `3 * x - 1`.
const KERNELS: &str = r#"
extern "C" __global__ void backward(const float* weight, const float* bias, float* d_weight, float* d_bias, unsigned seed) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    float x = 1.4f * __sinf((i * 2654435761u + seed * 40503u) % 6283u * 0.001f);
    float error = weight[i] * x + bias[i] - (3 * x - 1);
    d_weight[i] = error * x;
    d_bias[i] = error;
}

extern "C" __global__ void descend(float* values, const float* gradients) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] -= 0.2f * gradients[i];
}
"#;

fn main() -> AnyResult {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [rank, size, file] => {
            let (rank, size) = (rank.parse()?, size.parse()?);
            let gpu = rank % halfwire::gpu_count().max(1);
            train(
                &Communicator::from_nccl(
                    share_id(rank, file)?,
                    rank,
                    size,
                    gpu,
                    &Config::default(),
                )?,
                gpu,
            )
        }
        #[cfg(feature = "mpi")]
        [] => {
            let threading = halfwire::mpi::Threading::Multiple;
            let (universe, _) =
                halfwire::mpi::initialize_with_threading(threading).ok_or("MPI is running")?;
            let comm = Communicator::from_mpi(&universe.world(), &Config::default())?;
            train(&comm, comm.local_rank() % halfwire::gpu_count().max(1))
        }
        _ => {
            Err("give RANK SIZE FILE, or build with --features mpi and start under mpiexec".into())
        }
    }
}

fn share_id(rank: usize, file: &str) -> AnyResult<NcclId> {
    if rank == 0 {
        fs::write(file, NcclId::new()?.0)?;
    }
    for _ in 0..600 {
        if let Ok(Ok(id)) = fs::read(file).map(<[u8; 128]>::try_from) {
            return Ok(NcclId(id));
        }
        thread::sleep(Duration::from_millis(100));
    }
    Err(format!("rank 0 has not written {file}").into())
}

fn train(comm: &Communicator, gpu: usize) -> AnyResult {
    comm.connect_gpu(gpu)?;
    let context = CudaContext::new(gpu)?;
    let stream = context.new_stream()?;
    let module = context.load_module(compile_ptx(KERNELS)?)?;
    let backward = module.load_function("backward")?;
    let descend = module.load_function("descend")?;
    let grid = LaunchConfig::for_num_elems(LEN as u32);
    let zeros = || stream.alloc_zeros::<f32>(LEN);
    let (mut weight, mut bias, mut d_weight, mut d_bias) = (zeros()?, zeros()?, zeros()?, zeros()?);

    let mut policy = Policy::new(Compression::Fp16);
    for step in 0..=60 {
        if step == 30 {
            policy.set("weight", Compression::Int8)?;
        }
        let seed = (step * comm.size() + comm.rank()) as u32;
        let mut launch = stream.launch_builder(&backward);
        launch
            .arg(&weight)
            .arg(&bias)
            .arg(&mut d_weight)
            .arg(&mut d_bias)
            .arg(&seed);
        // SAFETY: these are the kernel's parameters, with one value for each thread.
        unsafe { launch.launch(grid)? };

        // This is enqueued on the slices' stream. `wait` returns any rank's failure.
        comm.all_reduce(
            [("weight", &mut d_weight), ("bias", &mut d_bias)],
            &policy,
            Reduce::MEAN,
        )?;
        comm.wait()?;

        for (values, gradients) in [(&mut weight, &d_weight), (&mut bias, &d_bias)] {
            // SAFETY: these are the kernel's parameters, with one value for each thread.
            unsafe {
                stream
                    .launch_builder(&descend)
                    .arg(values)
                    .arg(gradients)
                    .launch(grid)?
            };
        }
        if step % 10 == 0 && comm.rank() == 0 {
            let error = stream
                .clone_dtoh(&weight)?
                .iter()
                .map(|w| (w - 3.0).abs())
                .fold(0.0, f32::max);
            println!(
                "step {step:2}  max weight error {error:.1e}  {} bytes sent",
                comm.stats().wire_bytes
            );
        }
    }
    Ok(comm.close()?)
}
