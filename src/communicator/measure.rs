//! The collective that makes a [`Report`].

use super::{Communicator, Operation};
use crate::engine::local;
use crate::error::Result;
use crate::format::Compression;
use crate::format::random::{Key, Stage};
use crate::plan::PlanEntry;
use crate::plan::call::{Argument, OpType};
use crate::plan::reduce::Reduce;
use crate::policy::Formats;
use crate::report::{Report, TensorReport};
use crate::tensor::{self, Tensor, collect};

impl Communicator {
    /// A collective that measures what every format would do to `tensors`, and changes nothing.
    ///
    /// Call it before reducing them: values that have been rounded once show no error in that
    /// format. It waits for the GPU, and leaves out values that are not finite.
    pub fn measure<'a, 'f>(
        &self,
        tensors: impl IntoIterator<Item: Into<Tensor<'a>>>,
        formats: impl Into<Formats<'f>>,
    ) -> Result<Report> {
        let tensors = collect(tensors);
        let formats = formats.into().of_tensors(&tensors)?;
        let device = tensor::validate(&tensors, |_| false)?;
        let to_entry = |(tensor, id): (&Tensor<'_>, _)| PlanEntry {
            view: tensor.view.clone(),
            format: Compression::None,
            id,
        };
        let entries: Vec<_> = tensors.iter().zip(0..).map(to_entry).collect();
        let key = Key::new(self.rounding_counter(), Stage::Source { rank: self.rank() });
        // Waiting for the GPU has no deadline of its own, so earlier calls must be complete.
        self.wait()?;
        // SAFETY: `tensors` are borrowed until this function returns.
        let error_sums = unsafe { local::measure(device, &entries, key)? };

        let mut reports: Vec<_> = tensors
            .iter()
            .zip(formats)
            .zip(error_sums)
            .enumerate()
            .map(|(index, ((tensor, compression), measured))| TensorReport {
                name: tensor.name.clone().unwrap_or_else(|| index.to_string()),
                len: tensor.view.len,
                compression,
                dtype: tensor.view.dtype,
                measured,
            })
            .collect();
        // The sums have the same length for any tensor, so the ranks first compare the tensors.
        self.run(Operation {
            arguments: tensors
                .iter()
                .map(|tensor| Argument::new(tensor, Compression::None))
                .collect(),
            op_type: OpType::Measure,
            ..Operation::barrier()
        })?;
        let sums = reports
            .iter_mut()
            .flat_map(|TensorReport { measured, .. }| {
                [&mut measured.squares, &mut measured.flushed]
            });
        self.all_reduce(sums, Compression::None, Reduce::SUM.tag("measure"))?;
        Ok(Report { tensors: reports })
    }
}
