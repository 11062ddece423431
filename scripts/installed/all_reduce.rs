//! A compressed allreduce between two thread ranks, from a crate that depends on halfwire.

use halfwire::{Communicator, Compression, Config, Reduce};

fn main() -> halfwire::Result<()> {
    let ranks = Communicator::threads(2, &Config::default())?;
    std::thread::scope(|scope| {
        for comm in &ranks {
            scope.spawn(|| {
                let mut gradient = vec![comm.rank() as f32; 100_000];
                comm.all_reduce([&mut gradient], Compression::Fp16, Reduce::MEAN)
                    .unwrap();
                assert!(gradient.iter().all(|&value| value == 0.5));
            });
        }
    });
    Ok(())
}
