//! Seeded data, tensors on either device, and thread ranks.

use std::sync::Arc;
use std::time::Duration;

use halfwire::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use halfwire::{Communicator, Compression, Config, Tensor, compress, decompress};
use rand::prelude::*;
use rand_distr::{StandardNormal, StudentT};

pub fn create_config() -> Config {
    Config::default().timeout(Duration::from_secs(60))
}

pub fn generate_gaussian(seed: usize, len: usize, magnitude: f32) -> Vec<f32> {
    let samples = SmallRng::seed_from_u64(seed as u64).sample_iter(StandardNormal);
    samples
        .take(len)
        .map(|value: f32| value * magnitude)
        .collect()
}

pub fn generate_heavy_tailed(seed: usize, len: usize) -> Vec<f32> {
    let samples = SmallRng::seed_from_u64(seed as u64).sample_iter(StudentT::new(3.0).unwrap());
    samples.take(len).collect()
}

/// The format's rounding, Q. The unit tests compare it with the scalar definition.
pub fn round(format: Compression, values: &[f32]) -> Vec<f32> {
    let mut rounded = vec![0.0; values.len()];
    decompress(&compress([values], format).unwrap(), [&mut rounded]).unwrap();
    rounded
}

/// The relative L2 error of `actual` against the f64 mean of `inputs`.
pub fn compute_error_of_mean(actual: &[f32], inputs: &[Vec<f32>]) -> f64 {
    let (mut error, mut norm) = (0.0, 0.0);
    for (index, &actual) in actual.iter().enumerate() {
        let mean = inputs
            .iter()
            .map(|input| f64::from(input[index]))
            .sum::<f64>()
            / inputs.len() as f64;
        error += (f64::from(actual) - mean).powi(2);
        norm += mean * mean;
    }
    (error / norm).sqrt()
}

pub fn to_bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Runs `body` on each communicator's own thread.
pub fn run_on_each<T: Send>(
    ranks: Vec<Communicator>,
    body: impl Fn(&Communicator) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = ranks
            .into_iter()
            .map(|comm| scope.spawn(move || body(&comm)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub fn run_on_threads<T: Send>(size: usize, body: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    run_on_hosts(&vec![0; size], body)
}

/// `hosts` has each rank's host.
pub fn run_on_hosts<T: Send>(hosts: &[usize], body: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    let ranks = Communicator::threads_with(hosts.len(), |rank| {
        create_config().host(hosts[rank].to_string())
    });
    run_on_each(ranks.unwrap(), body)
}

/// The CPU, or a stream of the first GPU.
pub struct TestDevice(Option<Arc<CudaStream>>);

impl TestDevice {
    pub const CPU: Self = Self(None);

    pub fn gpu() -> Self {
        Self(Some(CudaContext::new(0).unwrap().new_stream().unwrap()))
    }

    pub fn upload(&self, values: &[f32]) -> TestTensor {
        match &self.0 {
            // An allocation cannot be empty.
            Some(stream) => TestTensor::Gpu(stream.clone_htod(&[values, &[0.0]].concat()).unwrap()),
            None => TestTensor::Cpu(values.to_vec()),
        }
    }
}

pub enum TestTensor {
    Cpu(Vec<f32>),
    Gpu(CudaSlice<f32>),
}

/// A mutable borrow of all of some [`TestTensor`].
pub enum BorrowedTensor<'a> {
    Cpu(&'a mut [f32]),
    Gpu(halfwire::cudarc::driver::CudaViewMut<'a, f32>),
}

impl TestTensor {
    pub fn borrow(&mut self) -> BorrowedTensor<'_> {
        match self {
            Self::Cpu(values) => BorrowedTensor::Cpu(values),
            Self::Gpu(values) => BorrowedTensor::Gpu(values.slice_mut(..values.len() - 1)),
        }
    }

    pub fn download(&self) -> Vec<f32> {
        match self {
            Self::Cpu(values) => values.clone(),
            Self::Gpu(values) => {
                values.stream().clone_dtoh(values).unwrap()[..values.len() - 1].to_vec()
            }
        }
    }
}

impl<'a> From<&'a mut BorrowedTensor<'_>> for Tensor<'a> {
    fn from(values: &'a mut BorrowedTensor<'_>) -> Self {
        match values {
            BorrowedTensor::Cpu(values) => (&mut **values).into(),
            BorrowedTensor::Gpu(values) => values.into(),
        }
    }
}
