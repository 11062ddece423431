//! A CPU trainer over MPI that measures its gradients and narrows their formats while it runs.
//!
//! ```sh
//! cargo build --release --features mpi --example mpi_trainer
//! mpiexec -n 4 target/release/examples/mpi_trainer
//! ```

mod model;

use halfwire::{Communicator, Compression, Config, Policy, Reduce, mpi};
use model::{Data, NAMES};

fn main() -> halfwire::Result<()> {
    let universe = mpi::initialize().expect("MPI starts once");
    let comm = Communicator::from_mpi(&universe.world(), &Config::default())?;

    let mut model = model::initialize_weights(comm.rank() as u64);
    let mut data = Data::of_rank(comm.rank());
    comm.broadcast(&mut model, 0, Compression::None)?;
    let mut policy = Policy::new(Compression::Fp16);
    for step in 0..=300 {
        let (loss, mut gradients) = data.backward(&model);
        if step == 100 {
            // The report, and so the policy, is the same on every rank.
            let report = comm.measure(NAMES.into_iter().zip(&gradients), &policy)?;
            policy = report.suggest(1e-2)?;
            policy.set("*.bias", Compression::None)?;
            if comm.rank() == 0 {
                println!(
                    "{report}\nfrom now on: {:?}",
                    policy.rules().collect::<Vec<_>>()
                );
            }
        }
        comm.all_reduce(NAMES.into_iter().zip(&mut gradients), &policy, Reduce::MEAN)?;
        model::step(&mut model, &gradients);
        if step % 50 == 0 && comm.rank() == 0 {
            println!(
                "step {step:3}  loss {loss:.4}  {} bytes sent",
                comm.stats().wire_bytes
            );
        }
    }
    comm.close()
}
