//! Lays tensors out on the wire, and cuts them into slices.
//!
//! In a buffer a slice's codes come first, with each tensor's padded to 16 bytes, and then its
//! scales. A plan has one entry for each tensor, whatever their sizes, so it is cheap to build.

use std::cmp::Reverse;

use crate::buffer::BufferRange;
use crate::format::random::Key;
use crate::format::{Compression, TILE};
use crate::tensor::view::View;

/// The alignment of every slice, and of every tensor's codes within it.
const ALIGNMENT: usize = 16;

/// By how much a slice can exceed an even share: one tile of the widest values, and padding.
const SLACK_BYTES: usize = TILE * 8 + 2 * ALIGNMENT;

/// Kernels count a segment's values and bytes in 31 bits.
const MAX_SLICE_BYTES: usize = 512 << 20;

/// A tensor, or a range of its rows that is encoded as one.
#[derive(Clone, Debug)]
pub(crate) struct PlanEntry {
    pub view: View,
    pub format: Compression,
    /// Identifies the tensor for stochastic rounding.
    pub id: u64,
}

impl PlanEntry {
    /// The entry for other values of the same tensor.
    pub fn with_view(&self, view: View) -> Self {
        Self { view, ..*self }
    }

    /// Rank `rank`'s `rows` of the tensor, as a tensor of their own.
    pub fn select_rows(&self, rows: std::ops::Range<usize>, row_len: usize, rank: usize) -> Self {
        Self {
            view: self.view.slice(rows.start * row_len..rows.end * row_len),
            format: self.format,
            id: self.id.wrapping_add(rank as u64),
        }
    }
}

/// Consecutive values of one tensor, with their codes and scales. Engines work on lists of these.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub entry: PlanEntry,
    /// The index in its tensor of the first value, a multiple of the tile.
    pub position: usize,
    pub codes: BufferRange,
    pub scales: BufferRange,
}

impl Segment {
    /// The random index of the first value, if the format is stochastic.
    pub fn random_index(&self, key: Key) -> u32 {
        if self.entry.format.is_stochastic() {
            key.get_index(self.entry.id, self.position)
        } else {
            0
        }
    }
}

/// A boundary between two tiles of a plan, with the bytes that precede it.
#[derive(Clone, Copy, Debug, Default)]
struct LayoutOffset {
    entry_index: usize,
    /// The index of the next value in that entry.
    position: usize,
    code_bytes: usize,
    scale_bytes: usize,
    /// The same values uncompressed.
    raw_bytes: usize,
}

impl LayoutOffset {
    /// The offset `len` values into `entry`, which starts at `self`.
    fn advance(self, entry: &PlanEntry, len: usize) -> Self {
        let padded_bytes = |format: Compression| {
            format
                .code_bytes(entry.view.dtype, len)
                .next_multiple_of(ALIGNMENT)
        };
        Self {
            entry_index: self.entry_index,
            position: len,
            code_bytes: self.code_bytes + padded_bytes(entry.format),
            scale_bytes: self.scale_bytes + entry.format.scale_bytes(len),
            raw_bytes: self.raw_bytes + padded_bytes(Compression::None),
        }
    }

    fn total_bytes(&self) -> usize {
        self.code_bytes + self.scale_bytes
    }
}

#[derive(Clone)]
pub(crate) struct Plan {
    entries: Vec<PlanEntry>,
    /// The start of each entry, and then the end.
    offsets: Vec<LayoutOffset>,
}

impl Plan {
    pub fn new(entries: impl IntoIterator<Item = PlanEntry>) -> Self {
        let mut entries: Vec<_> = entries
            .into_iter()
            .filter(|entry| entry.view.len > 0)
            .collect();
        // Wider scales come first, so that all are aligned. Each format's codes are consecutive, so
        // that NCCL can sum them in one operation.
        entries.sort_by_key(|entry| {
            Reverse((entry.format.properties().scale_bytes, entry.format as u8))
        });
        let mut offsets = Vec::with_capacity(entries.len() + 1);
        let mut offset = LayoutOffset::default();
        for entry in &entries {
            offsets.push(offset);
            offset = LayoutOffset {
                entry_index: offsets.len(),
                position: 0,
                ..offset.advance(entry, entry.view.len)
            };
        }
        offsets.push(offset);
        Self { entries, offsets }
    }

    /// The bytes of all codes and scales.
    pub fn total_bytes(&self) -> usize {
        self.offsets[self.entries.len()].total_bytes()
    }

    /// The number of even slices at which each fits in `max_slice_bytes`.
    pub fn count_slices(&self, max_slice_bytes: usize) -> usize {
        self.total_bytes().div_ceil(max_slice_bytes - SLACK_BYTES)
    }

    /// One of `slice_count` slices of about equal bytes. Those from `slice_count` on are empty.
    pub fn slice(&self, index: usize, slice_count: usize) -> Slice<'_> {
        let find_boundary = |index: usize| {
            let bytes = if index >= slice_count {
                self.total_bytes()
            } else {
                (self.total_bytes() as u128 * index as u128 / slice_count as u128) as usize
            };
            self.find_offset(bytes, LayoutOffset::total_bytes)
        };
        Slice {
            plan: self,
            start: find_boundary(index),
            end: find_boundary(index + 1),
        }
    }

    /// Slices that each fill `max_code_bytes` or `max_scale_bytes`, except for the last. Both limits
    /// must hold a tile.
    pub fn split_greedily(&self, max_code_bytes: usize, max_scale_bytes: usize) -> Vec<Slice<'_>> {
        let mut slices = Vec::new();
        let mut start = LayoutOffset::default();
        while start.entry_index < self.entries.len() {
            let end = std::cmp::min_by_key(
                self.find_offset(start.code_bytes + max_code_bytes, |offset| {
                    offset.code_bytes
                }),
                self.find_offset(start.scale_bytes + max_scale_bytes, |offset| {
                    offset.scale_bytes
                }),
                LayoutOffset::total_bytes,
            );
            slices.push(Slice {
                plan: self,
                start,
                end,
            });
            start = end;
        }
        slices
    }

    /// The whole plan, in slices that are as large as kernels allow.
    pub fn split_for_kernels(&self) -> impl Iterator<Item = Slice<'_>> + Clone {
        let slice_count = self.count_slices(MAX_SLICE_BYTES);
        (0..slice_count).map(move |index| self.slice(index, slice_count))
    }

    /// The last offset at which `count_bytes` gives at most `max_bytes`.
    fn find_offset(
        &self,
        max_bytes: usize,
        count_bytes: impl Fn(&LayoutOffset) -> usize,
    ) -> LayoutOffset {
        let index = self
            .offsets
            .partition_point(|offset| count_bytes(offset) <= max_bytes)
            - 1;
        let start = self.offsets[index];
        let Some(entry) = self.entries.get(index) else {
            return start;
        };
        let tile_bytes = count_bytes(&LayoutOffset::default().advance(entry, TILE));
        let tile_count = (max_bytes - count_bytes(&start)) / tile_bytes;
        start.advance(entry, tile_count.min((entry.view.len - 1) / TILE) * TILE)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Slice<'a> {
    plan: &'a Plan,
    start: LayoutOffset,
    end: LayoutOffset,
}

impl Slice<'_> {
    pub fn code_bytes(&self) -> usize {
        self.end.code_bytes - self.start.code_bytes
    }

    pub fn scale_bytes(&self) -> usize {
        self.end.scale_bytes - self.start.scale_bytes
    }

    /// The bytes of the slice in a buffer.
    pub fn total_bytes(&self) -> usize {
        self.code_bytes() + self.scale_bytes().next_multiple_of(ALIGNMENT)
    }

    /// The bytes that the slice would take uncompressed.
    pub fn raw_bytes(&self) -> usize {
        self.end.raw_bytes - self.start.raw_bytes
    }

    /// Appends the slice's segments, with their codes and scales at the start of `buffer`.
    pub fn push_segments(&self, mut buffer: BufferRange, segments: &mut Vec<Segment>) {
        let codes = buffer.take(self.code_bytes());
        self.push_split_segments(codes, buffer, segments);
    }

    /// As [`push_segments`](Self::push_segments), with the `scales` in a buffer of their own.
    pub fn push_split_segments(
        &self,
        mut codes: BufferRange,
        mut scales: BufferRange,
        segments: &mut Vec<Segment>,
    ) {
        segments.extend(self.list_entries().map(|(entry, position)| {
            let View { dtype, len, .. } = entry.view;
            Segment {
                // Kernels write whole vec4s, which can extend into the padding.
                codes: codes.take(
                    entry
                        .format
                        .code_bytes(dtype, len)
                        .next_multiple_of(ALIGNMENT),
                ),
                scales: scales.take(entry.format.scale_bytes(len)),
                entry,
                position,
            }
        }));
    }

    /// Appends segments with no codes or scales, for a pass that reads and writes only values.
    pub fn push_value_segments(&self, segments: &mut Vec<Segment>) {
        segments.extend(self.list_entries().map(|(entry, position)| Segment {
            entry,
            position,
            codes: BufferRange::EMPTY,
            scales: BufferRange::EMPTY,
        }));
    }

    /// The part of each tensor in the slice, with the index of its first value.
    fn list_entries(&self) -> impl Iterator<Item = (PlanEntry, usize)> {
        let Self { plan, start, end } = *self;
        let entry_indices = start.entry_index..end.entry_index + usize::from(end.position > 0);
        entry_indices.filter_map(move |index| {
            let entry = &plan.entries[index];
            let first = if index == start.entry_index {
                start.position
            } else {
                0
            };
            let last = if index == end.entry_index {
                end.position
            } else {
                entry.view.len
            };
            (first < last).then(|| (entry.with_view(entry.view.slice(first..last)), first))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::tensor::DType;
    use crate::testing::seeded_config;

    fn any_tensor() -> impl Strategy<Value = (usize, DType, Compression)> {
        let dtype = prop::sample::select(vec![DType::F32, DType::Bf16, DType::F64, DType::U8]);
        let len = prop_oneof![0..4usize, 250..260usize, 0..20_000usize];
        (len, dtype, prop::sample::select(Compression::ALL.to_vec()))
    }

    proptest! {
        #![proptest_config(seeded_config(300))]
        #[test]
        fn slices_fit_their_buffer_and_hold_every_value_once(
            tensors in prop::collection::vec(any_tensor(), 0..12),
            capacity in 4096..40_000usize,
            is_greedy in any::<bool>(),
        ) {
            let plan = Plan::new(tensors.iter().zip(0..).map(|(&(len, dtype, format), id)| PlanEntry {
                view: View::contiguous(0, dtype, len),
                format: format.for_dtype(dtype),
                id,
            }));
            let slice_count = plan.count_slices(capacity);
            let max_scale_bytes = capacity / 256;
            let max_code_bytes = capacity - max_scale_bytes - ALIGNMENT;
            let slices = if is_greedy {
                plan.split_greedily(max_code_bytes, max_scale_bytes)
            } else {
                (0..=slice_count).map(|index| plan.slice(index, slice_count)).collect()
            };
            // SAFETY: the test only computes addresses.
            let buffer = unsafe { BufferRange::from_raw_parts(0, capacity) };
            let mut value_counts = vec![0; tensors.len()];
            for (index, slice) in slices.iter().enumerate() {
                if is_greedy {
                    prop_assert!(slice.code_bytes() <= max_code_bytes);
                    prop_assert!(slice.scale_bytes() <= max_scale_bytes);
                    let is_full = slice.code_bytes() + 8 * TILE > max_code_bytes
                        || slice.scale_bytes() + 16 > max_scale_bytes;
                    prop_assert!(is_full || index == slices.len() - 1);
                }
                prop_assert!(slice.total_bytes() <= capacity);
                let mut segments = Vec::new();
                slice.push_segments(buffer, &mut segments);
                let mut codes_end = 0;
                let mut scales_end = slice.code_bytes();
                for Segment { entry, position, codes, scales } in segments {
                    let PlanEntry { view, format, id } = entry;
                    prop_assert_eq!(position, value_counts[id as usize]);
                    prop_assert!(position % TILE == 0 && codes.address() % ALIGNMENT == 0);
                    prop_assert!(scales.address() % format.properties().scale_bytes.max(1) == 0);
                    prop_assert!(codes.address() >= codes_end && scales.address() >= scales_end);
                    value_counts[id as usize] += view.len;
                    codes_end = codes.address() + format.code_bytes(view.dtype, view.len);
                    scales_end = scales.address() + format.scale_bytes(view.len);
                }
                prop_assert!(codes_end <= slice.code_bytes() && scales_end <= slice.total_bytes());
            }
            prop_assert!(value_counts.iter().eq(tensors.iter().map(|tensor| &tensor.0)));
        }
    }
}
