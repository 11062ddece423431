//! Chooses between ordinary and non-temporal stores for codes that another core reads.
//!
//! Ordinary stores are faster if both cores share a cache, and non-temporal ones otherwise. Threads
//! migrate, and virtual machines hide the layout, so a long reduction periodically times both.

use std::time::Duration;

use crate::plan::scratch::PIPELINE_DEPTH;

/// Up to this size, codes are always written with ordinary stores.
const MAX_CACHED_BYTES: usize = 10 << 10;

/// A trial takes the first chunks of a call: half with non-temporal stores, and half without.
const TRIAL_CHUNK_COUNT: usize = 8;

/// The chunks from one trial to the next.
const CHUNKS_BETWEEN_TRIALS: usize = 512;

/// What a communicator remembers from call to call.
#[derive(Default)]
pub(crate) struct StoreTuner {
    prefers_cache: bool,
    chunks_until_trial: usize,
}

/// The duration of each chunk of a trial.
pub(super) struct Trial([Duration; TRIAL_CHUNK_COUNT]);

impl StoreTuner {
    /// Whether `byte_count` of codes are to be written with non-temporal stores.
    pub(super) fn is_non_temporal(&self, byte_count: usize) -> bool {
        byte_count > MAX_CACHED_BYTES && !self.prefers_cache
    }

    /// Counts a reduction's chunks, and starts a trial if one is due. All ranks count alike.
    pub(super) fn start_reduction(&mut self, chunk_count: usize) -> Option<Trial> {
        let starts_trial =
            self.chunks_until_trial == 0 && chunk_count >= TRIAL_CHUNK_COUNT + PIPELINE_DEPTH;
        if starts_trial {
            self.chunks_until_trial = CHUNKS_BETWEEN_TRIALS;
        }
        self.chunks_until_trial = self.chunks_until_trial.saturating_sub(chunk_count);
        starts_trial.then(|| Trial(Default::default()))
    }
}

impl Trial {
    /// Sets the store mode for a pass of `chunk`, and returns the duration to add that pass's to.
    pub fn select_mode(&mut self, tuner: &mut StoreTuner, chunk: usize) -> Option<&mut Duration> {
        // The first use of each slot in each mode only warms the caches up.
        let [
            _,
            _,
            non_temporal_0,
            non_temporal_1,
            _,
            _,
            cached_0,
            cached_1,
        ] = self.0;
        tuner.prefers_cache = match chunk {
            ..TRIAL_CHUNK_COUNT => chunk >= TRIAL_CHUNK_COUNT / 2,
            _ => cached_0.min(cached_1) < non_temporal_0.min(non_temporal_1),
        };
        self.0.get_mut(chunk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a reduction whose chunks take these times. Returns how many were non-temporal.
    fn simulate_reduction(
        tuner: &mut StoreTuner,
        chunk_count: usize,
        non_temporal_micros: u64,
        cached_micros: u64,
    ) -> usize {
        let mut trial = tuner.start_reduction(chunk_count);
        let run_chunk = |&chunk: &usize| {
            let duration = trial
                .as_mut()
                .and_then(|trial| trial.select_mode(tuner, chunk));
            let is_non_temporal = tuner.is_non_temporal(1 << 20);
            if let Some(duration) = duration {
                *duration += Duration::from_micros(if is_non_temporal {
                    non_temporal_micros
                } else {
                    cached_micros
                });
            }
            is_non_temporal
        };
        (0..chunk_count).filter(run_chunk).count()
    }

    #[test]
    fn faster_mode_is_kept_until_the_next_trial() {
        let mut tuner = StoreTuner::default();
        assert_eq!(simulate_reduction(&mut tuner, 3, 9, 5), 3);
        assert_eq!(simulate_reduction(&mut tuner, 20, 9, 5), 4);
        assert_eq!(
            simulate_reduction(&mut tuner, CHUNKS_BETWEEN_TRIALS, 5, 9),
            0
        );
        assert_eq!(simulate_reduction(&mut tuner, 20, 5, 9), 16);
        assert_eq!(simulate_reduction(&mut tuner, 20, 5, 9), 20);
    }
}
