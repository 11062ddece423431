//! Finds tensors that share memory. Interleaved views, such as two columns of a grid, do not.

use std::ops::Range;

use super::view::{Dim, View, locate};

/// The bytes of a tensor, as equal runs in ascending order of address.
struct Footprint {
    extent: Range<usize>,
    run_bytes: usize,
    dims: Vec<Dim>,
    /// False where values of the tensor may coincide. Its whole extent then counts as one run.
    is_self_disjoint: bool,
}

impl Footprint {
    fn new(view: &View) -> Self {
        let mut start = view.address;
        let mut run_bytes = view.dtype.size();
        let mut dims = view
            .strided
            .as_ref()
            .map_or(Vec::new(), |s| s.dims.to_vec());
        if dims.is_empty() {
            run_bytes *= view.len;
        }
        for dim in &mut dims {
            start = start.wrapping_add_signed(dim.stride.min(0) * (dim.len as isize - 1));
            dim.stride = dim.stride.abs();
        }
        dims.sort_by_key(|dim| dim.stride);
        let mut extent_bytes = run_bytes;
        let mut is_self_disjoint = true;
        for dim in &dims {
            is_self_disjoint &= dim.stride as usize >= extent_bytes;
            extent_bytes += dim.stride as usize * (dim.len - 1);
        }
        while !dims.is_empty() && dims[0].stride as usize == run_bytes {
            run_bytes *= dims.remove(0).len;
        }
        if !is_self_disjoint {
            run_bytes = extent_bytes;
            dims.clear();
        }
        Self {
            extent: start..start + extent_bytes,
            run_bytes,
            dims,
            is_self_disjoint,
        }
    }

    fn list_runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.dims.iter().map(|dim| dim.len).product())
            .map(|index| locate(self.extent.start, &self.dims, index))
            .map(|start| start..start + self.run_bytes)
    }

    /// Whether `self` overlaps `later`, which starts within its extent.
    fn overlaps(&self, later: &Self) -> bool {
        if are_interleaved([self, later].into_iter()) {
            return false;
        }
        let mut first_runs = self.list_runs().peekable();
        let mut later_runs = later.list_runs().peekable();
        while let (Some(a), Some(b)) = (first_runs.peek(), later_runs.peek()) {
            if a.end <= b.start {
                first_runs.next();
            } else if b.end <= a.start {
                later_runs.next();
            } else {
                return true;
            }
        }
        false
    }
}

/// Whether the footprints occupy disjoint parts of a period with which they all repeat. That
/// decides most interleaved views without iterating over their runs.
fn are_interleaved<'a>(footprints: impl Iterator<Item = &'a Footprint> + Clone) -> bool {
    let dims = footprints.clone().flat_map(|footprint| &footprint.dims);
    let period = (dims.map(|dim| dim.stride as usize)).fold(0, greatest_common_divisor);
    if period == 0 {
        return false;
    }
    let mut parts: Vec<_> = footprints
        .map(|f| (f.extent.start % period, f.run_bytes))
        .collect();
    parts.sort_unstable();
    parts.push((parts[0].0 + period, 0));
    parts
        .windows(2)
        .all(|pair| pair[0].0 + pair[0].1 <= pair[1].0)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

/// The positions of two of `views` that overlap where at least one is written. A written view
/// that overlaps itself is given twice.
pub(crate) fn find<'a>(views: impl Iterator<Item = (&'a View, bool)>) -> Option<(usize, usize)> {
    let mut footprints: Vec<_> = (views.enumerate())
        .filter(|(_, (view, _))| view.len > 0)
        .map(|(index, (view, is_written))| (Footprint::new(view), index, is_written))
        .collect();
    footprints.sort_unstable_by_key(|(footprint, ..)| footprint.extent.start);
    if let Some((_, index, _)) = footprints
        .iter()
        .find(|(f, _, is_written)| *is_written && !f.is_self_disjoint)
    {
        return Some((*index, *index));
    }
    let mut rest = &footprints[..];
    while let Some((first, ..)) = rest.first() {
        let mut end = first.extent.end;
        let touching = rest.iter().take_while(|(footprint, ..)| {
            let touches = footprint.extent.start < end;
            end = end.max(footprint.extent.end);
            touches
        });
        let cluster;
        (cluster, rest) = rest.split_at(touching.count());
        let is_written = cluster.iter().any(|(.., is_written)| *is_written);
        if is_written
            && cluster.len() > 1
            && !are_interleaved(cluster.iter().map(|(footprint, ..)| footprint))
            && let Some(pair) = find_overlapping_pair(cluster)
        {
            return Some(pair);
        }
    }
    None
}

/// `footprints` are in order of their starts, with their positions and whether they are written.
fn find_overlapping_pair(footprints: &[(Footprint, usize, bool)]) -> Option<(usize, usize)> {
    footprints
        .iter()
        .enumerate()
        .find_map(|(position, (footprint, index, is_written))| {
            let later = footprints[position + 1..].iter();
            let (_, other, _) = (later
                .take_while(|(other, ..)| other.extent.start < footprint.extent.end))
            .find(|(other, _, is_other_written)| {
                (*is_written || *is_other_written) && footprint.overlaps(other)
            })?;
            Some((*index.min(other), *index.max(other)))
        })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::tensor::DType;
    use crate::testing::seeded_config;

    /// A view of a 6 by 8 grid, with steps and perhaps transposed or reversed.
    fn arbitrary_view() -> impl Strategy<Value = View> {
        (
            0..6usize,
            0..8usize,
            1..4usize,
            1..4usize,
            1..7usize,
            1..9usize,
            0..3,
        )
            .prop_map(
                |(row, column, row_step, column_step, rows, columns, orientation)| {
                    let rows = rows.min((6 - row).div_ceil(row_step));
                    let columns = columns.min((8 - column).div_ceil(column_step));
                    let (start, row_step, column_step) = (
                        row * 8 + column,
                        8 * row_step as isize,
                        column_step as isize,
                    );
                    let (start, shape, strides) = match orientation {
                        0 => (start, [rows, columns], [row_step, column_step]),
                        1 => (start, [columns, rows], [column_step, row_step]),
                        _ => (
                            start + (rows - 1) * row_step as usize,
                            [rows, columns],
                            [-row_step, column_step],
                        ),
                    };
                    View::new(4096 + 4 * start, DType::F32, &shape, &strides).unwrap()
                },
            )
    }

    fn list_addresses(view: &View) -> HashSet<usize> {
        let mut all = HashSet::new();
        view.for_each_run(0..view.len, |start, count, stride| {
            all.extend(
                (0..count as isize).map(|position| start.wrapping_add_signed(position * stride)),
            );
        });
        all
    }

    proptest! {
        #![proptest_config(seeded_config(2000))]
        #[test]
        fn overlap_detection_is_exact_for_two_views(a in arbitrary_view(), b in arbitrary_view()) {
            let is_shared = !list_addresses(&a).is_disjoint(&list_addresses(&b));
            prop_assert_eq!(find([(&a, true), (&b, false)].into_iter()), is_shared.then_some((0, 1)));
            prop_assert_eq!(find([(&a, false), (&b, false)].into_iter()), None);
        }

        #[test]
        fn overlap_detection_is_exact_for_multiple_views(views in prop::collection::vec(arbitrary_view(), 3..5)) {
            let all: HashSet<_> = views.iter().flat_map(list_addresses).collect();
            let is_shared = all.len() < views.iter().map(|view| view.len).sum();
            prop_assert_eq!(find(views.iter().map(|view| (view, true))).is_some(), is_shared);
        }
    }

    #[test]
    fn an_expanded_tensor_may_be_read_but_not_written() {
        let expanded = View::new(4096, DType::F32, &[3, 5], &[0, 1]).unwrap();
        assert_eq!(find([(&expanded, true)].into_iter()), Some((0, 0)));
        assert_eq!(find([(&expanded, false)].into_iter()), None);
    }
}
