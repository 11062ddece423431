//! The model of the CPU examples: two layers that learn a fixed random teacher's outputs.

use rand::prelude::*;
use rand_distr::StandardNormal;

const INPUTS: usize = 64;
const HIDDEN: usize = 256;
const BATCH: usize = 32;

pub const NAMES: [&str; 3] = ["hidden.weight", "hidden.bias", "head.weight"];

/// The weights, or their gradients, in the order of [`NAMES`].
pub type Tensors = [Vec<f32>; 3];

fn sample_normal(random: &mut SmallRng, len: usize, standard_deviation: f32) -> Vec<f32> {
    (0..len)
        .map(|_| standard_deviation * random.sample::<f32, _>(StandardNormal))
        .collect()
}

pub fn initialize_weights(seed: u64) -> Tensors {
    let random = &mut SmallRng::seed_from_u64(seed);
    [
        sample_normal(random, HIDDEN * INPUTS, 0.125),
        vec![0.0; HIDDEN],
        sample_normal(random, HIDDEN, 0.0625),
    ]
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The hidden layer and the output.
fn forward([weight, bias, head]: &Tensors, input: &[f32]) -> (Vec<f32>, f32) {
    let unit = |(row, bias): (&[f32], &f32)| (dot(row, input) + bias).tanh();
    let hidden: Vec<_> = weight.chunks(INPUTS).zip(bias).map(unit).collect();
    let output = dot(&hidden, head);
    (hidden, output)
}

/// One rank's own stream of examples.
pub struct Data {
    teacher: Tensors,
    random: SmallRng,
}

impl Data {
    pub fn of_rank(rank: usize) -> Self {
        Self {
            teacher: initialize_weights(u64::MAX),
            random: SmallRng::seed_from_u64(1000 + rank as u64),
        }
    }

    /// The mean squared error of the next batch, and its gradients.
    pub fn backward(&mut self, model: &Tensors) -> (f32, Tensors) {
        let (mut loss, mut gradients) =
            (0.0, model.each_ref().map(|tensor| vec![0.0; tensor.len()]));
        for _ in 0..BATCH {
            let input = sample_normal(&mut self.random, INPUTS, 1.0);
            let (hidden, output) = forward(model, &input);
            let residual = output - forward(&self.teacher, &input).1;
            loss += residual * residual / BATCH as f32;
            for (unit, value) in hidden.into_iter().enumerate() {
                let output_gradient = 2.0 * residual / BATCH as f32;
                let hidden_gradient = output_gradient * model[2][unit] * (1.0 - value * value);
                gradients[2][unit] += output_gradient * value;
                gradients[1][unit] += hidden_gradient;
                let row = gradients[0][unit * INPUTS..].iter_mut();
                row.zip(&input)
                    .for_each(|(gradient, x)| *gradient += hidden_gradient * x);
            }
        }
        (loss, gradients)
    }
}

pub fn step(model: &mut Tensors, gradients: &Tensors) {
    let pairs = model.iter_mut().flatten().zip(gradients.iter().flatten());
    pairs.for_each(|(weight, gradient)| *weight -= 0.02 * gradient);
}
