//! The order in which chunks go through the phases of an algorithm.

use crate::error::Result;
use crate::plan::scratch::PIPELINE_DEPTH;

/// One phase of one chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Step {
    pub chunk: usize,
    pub phase: usize,
    /// The chunk's pipeline slot.
    pub slot: usize,
}

/// Calls `run_step` for each phase of each chunk. Every phase but the last ends by starting a
/// transfer, so the slots alternate: one is encoded or reduced while the other's messages move.
pub(super) fn for_each_step(
    chunk_count: usize,
    phase_count: usize,
    mut run_step: impl FnMut(Step) -> Result<()>,
) -> Result<()> {
    let mut run = |chunk: usize, phase: usize| {
        let slot = chunk % PIPELINE_DEPTH;
        if chunk < chunk_count {
            run_step(Step { chunk, phase, slot })
        } else {
            Ok(())
        }
    };
    let last_phase = phase_count - 1;
    for first_chunk in (0..chunk_count + PIPELINE_DEPTH).step_by(PIPELINE_DEPTH) {
        for phase in 0..last_phase {
            for chunk in first_chunk..first_chunk + PIPELINE_DEPTH {
                // A slot starts its next chunk immediately after finishing one.
                if phase == 0 && chunk >= PIPELINE_DEPTH {
                    run(chunk - PIPELINE_DEPTH, last_phase)?;
                }
                run(chunk, phase)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_alternate_and_each_finishes_a_chunk_before_its_next() {
        let mut steps = Vec::new();
        let record_step = |step: Step| {
            steps.push((step.chunk, step.phase));
            Ok(())
        };
        for_each_step(3, 3, record_step).unwrap();
        let expected = [
            (0, 0),
            (1, 0),
            (0, 1),
            (1, 1),
            (0, 2),
            (2, 0),
            (1, 2),
            (2, 1),
            (2, 2),
        ];
        assert_eq!(steps, expected);
    }
}
