//! Which ranks share a host, and which rank reduces which shard.

use std::collections::HashMap;
use std::ops::Range;

/// The ranks by host, as one rank sees them.
///
/// In a reduction, each rank owns one shard. The ranks form groups, and in each group one *local
/// reducer* first adds the group's values of a shard. If the topology is hierarchical, the groups are
/// the hosts, and local reducers send their partial sums to the shard's owner. Otherwise all ranks
/// are one group, and each owner is its own local reducer.
#[derive(Debug)]
pub(crate) struct Topology {
    pub rank: usize,
    pub size: usize,
    /// The ranks on this rank's host, in order.
    pub host_ranks: Vec<usize>,
    /// The ranks of this rank's group, in order.
    pub members: Vec<GroupMember>,
    /// This rank's index in `members`.
    pub member_index: usize,
    /// The owner of each shard, in the order of the shards in this group's buffers.
    pub shard_owners: Vec<usize>,
    /// For each group, its local reducer of the shard that this rank owns.
    pub local_reducers: Vec<usize>,
    /// The index of this rank's group.
    pub group_index: usize,
    /// The most shards that any rank receives from its group at once.
    pub max_shards_per_buffer: usize,
    /// What a group's partial sum is divided by, so that it cannot overflow: a power of two that is
    /// at least any group's size, or 1 if there is one group.
    pub partial_sum_divisor: usize,
}

#[derive(Debug)]
pub(crate) struct GroupMember {
    pub rank: usize,
    /// The indices in `shard_owners` of the shards that it reduces for the group. It owns the first.
    pub shards: Range<usize>,
}

impl Topology {
    /// `hosts` has each rank's host identity.
    pub fn new(rank: usize, hosts: &[u64]) -> Self {
        let size = hosts.len();
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut group_indices = HashMap::new();
        for (peer, host) in hosts.iter().enumerate() {
            let index = *group_indices.entry(host).or_insert(groups.len());
            groups.resize(groups.len().max(index + 1), Vec::new());
            groups[index].push(peer);
        }
        let mut group_index = group_indices[&hosts[rank]];
        let host_ranks = groups[group_index].clone();
        if groups.len() == size {
            groups = vec![(0..size).collect()];
            group_index = 0;
        }

        let group = &groups[group_index];
        let mut members = Vec::new();
        let mut shard_owners = Vec::new();
        for (index, &member) in group.iter().enumerate() {
            let start = shard_owners.len();
            shard_owners.push(member);
            shard_owners.extend(
                list_remote_ranks(&groups, group_index)
                    .skip(index)
                    .step_by(group.len()),
            );
            members.push(GroupMember {
                rank: member,
                shards: start..shard_owners.len(),
            });
        }
        let find_local_reducer = |(index, ranks): (usize, &Vec<usize>)| {
            let position = list_remote_ranks(&groups, index).position(|owner| owner == rank);
            position.map_or(rank, |position| ranks[position % ranks.len()])
        };
        let group_sizes = groups.iter().map(Vec::len);
        let max_group_size = group_sizes.clone().fold(1, usize::max);
        Self {
            rank,
            size,
            host_ranks,
            members,
            member_index: group.partition_point(|&member| member < rank),
            shard_owners,
            local_reducers: groups.iter().enumerate().map(find_local_reducer).collect(),
            group_index,
            max_shards_per_buffer: group_sizes
                .map(|len| size.next_multiple_of(len))
                .fold(0, usize::max),
            partial_sum_divisor: if groups.len() > 1 {
                max_group_size.next_power_of_two()
            } else {
                1
            },
        }
    }

    pub fn is_hierarchical(&self) -> bool {
        self.local_reducers.len() > 1
    }

    /// The indices in `shard_owners` of the shards that this rank reduces for its group.
    pub fn local_shards(&self) -> Range<usize> {
        self.members[self.member_index].shards.clone()
    }

    /// The ranks with which this one exchanges shards in a reduction, in order.
    pub fn list_reduction_peers(&self) -> Vec<usize> {
        let is_reduction_peer = |peer: &usize| {
            self.members.iter().any(|member| member.rank == *peer)
                || self.local_reducers.contains(peer)
                || self.shard_owners[self.local_shards()].contains(peer)
        };
        self.peers().filter(is_reduction_peer).collect()
    }

    /// Every rank but this one.
    pub fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        list_peers(self.rank, self.size)
    }
}

/// All of `size` ranks except `rank`.
pub(crate) fn list_peers(rank: usize, size: usize) -> impl Iterator<Item = usize> + Clone {
    (0..size).filter(move |&peer| peer != rank)
}

/// The ranks outside one group. Assigning their shards round-robin in this order pairs equal local
/// ranks wherever the hosts are of one size.
fn list_remote_ranks(groups: &[Vec<usize>], group_index: usize) -> impl Iterator<Item = usize> {
    let other_groups = groups[..group_index]
        .iter()
        .chain(&groups[group_index + 1..]);
    other_groups.flatten().copied()
}

/// The rows of `rank` when `row_count` rows are split among `size` ranks. The first ranks get one
/// extra row each if the split is uneven.
pub(crate) fn split_rows(row_count: usize, rank: usize, size: usize) -> Range<usize> {
    let first_row = |rank: usize| row_count / size * rank + rank.min(row_count % size);
    first_row(rank)..first_row(rank + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded_config;

    proptest! {
        #![proptest_config(seeded_config(200))]
        #[test]
        fn reduction_peers_are_symmetric(hosts in prop::collection::vec(0..5u64, 1..24)) {
            let peers_by_rank: Vec<_> = (0..hosts.len())
                .map(|rank| Topology::new(rank, &hosts).list_reduction_peers())
                .collect();
            for (rank, peers) in peers_by_rank.iter().enumerate() {
                prop_assert!(peers.iter().all(|&peer| peers_by_rank[peer].contains(&rank)));
            }
        }
    }

    #[test]
    fn hosts_of_equal_size_connect_only_equal_local_ranks() {
        let peers = Topology::new(4, &[0, 0, 0, 1, 1, 1, 2, 2, 2]).list_reduction_peers();
        assert_eq!(peers, [1, 3, 5, 7]);
    }
}
