//! What every algorithm knows about its call.

use crate::engine::{Copies, Output, Reduction};
use crate::format::random::{Key, Stage};
use crate::plan::Slice;
use crate::plan::call::Call;
use crate::plan::reduce::Reduce;
use crate::plan::topology::Topology;
use crate::stats::Counters;

#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub call: &'a Call,
    pub topology: &'a Topology,
    pub counters: &'a Counters,
}

impl CallContext<'_> {
    pub(super) fn get_key(&self, stage: Stage) -> Key {
        Key::new(self.call.seed, stage)
    }

    /// The key with which this rank rounds its own values.
    pub(super) fn get_source_key(&self) -> Key {
        self.get_key(Stage::Source {
            rank: self.topology.rank,
        })
    }

    /// Adds `slice`, sent to `peer_count` ranks, to the statistics.
    pub(super) fn count_sent(&self, slice: &Slice<'_>, peer_count: usize) {
        self.counters.add(
            peer_count * slice.total_bytes(),
            peer_count * slice.raw_bytes(),
        );
    }

    /// The last reduction of a shard, over `sources` that are all encoded. Source `local_index` is
    /// this rank's.
    pub(super) fn build_final_reduction(
        &self,
        reduce: &Reduce,
        sources: Copies,
        local_index: usize,
        output: Output,
    ) -> Reduction {
        Reduction {
            sources,
            local_index,
            local_key: None,
            divisor: reduce.divisor(self.topology.size),
            scale: reduce.scale * self.topology.partial_sum_divisor as f64,
            is_mean: reduce.is_mean(self.topology.size),
            output,
            result_key: self.get_key(Stage::Result),
        }
    }
}
