//! Finds the few patterns that may match a name, without trying all of them.
//!
//! One automaton for all patterns would track every leading `*` at every byte of the name. Here a
//! pattern is a candidate only if the name contains one of its substrings.

use std::collections::HashMap;

use aho_corasick::AhoCorasick;

use super::pattern::{Pattern, SubstringSet};
use crate::error::{Error, Result};

/// Rules are identified by their indices in the sequence that the index was built from.
#[derive(Debug)]
pub(super) struct RuleIndex {
    pub rule_count: usize,
    rules_by_name: HashMap<Box<[u8]>, Vec<usize>>,
    substring_searcher: AhoCorasick,
    /// In the order of the searcher's pattern IDs.
    rules_by_substring: Vec<Vec<usize>>,
    /// Rules such as `*`, which are candidates for every name.
    rules_without_substring: Vec<usize>,
}

impl RuleIndex {
    pub fn build(patterns: &[&Pattern]) -> Result<Self> {
        let mut use_counts = HashMap::<&[u8], usize>::new();
        for pattern in patterns {
            if let Pattern::Wildcard(wildcard) = pattern {
                for substring in wildcard.substring_sets.iter().flatten() {
                    *use_counts.entry(substring).or_default() += 1;
                }
            }
        }
        // The substrings that the fewest rules share give the fewest false candidates.
        let count_uses = |set: &&SubstringSet| set.iter().map(|s| use_counts[&**s]).max();

        let mut rules_by_name = HashMap::<_, Vec<_>>::new();
        let mut rules_by_substring = HashMap::<&[u8], Vec<_>>::new();
        let mut rules_without_substring = Vec::new();
        for (rule, pattern) in patterns.iter().enumerate() {
            match pattern {
                Pattern::Exact(name) => rules_by_name.entry(name.clone()).or_default().push(rule),
                Pattern::Wildcard(wildcard) => {
                    let Some(set) = wildcard.substring_sets.iter().min_by_key(count_uses) else {
                        rules_without_substring.push(rule);
                        continue;
                    };
                    for substring in set {
                        rules_by_substring.entry(substring).or_default().push(rule);
                    }
                }
            }
        }
        let (substrings, rules_by_substring): (Vec<_>, _) = rules_by_substring.into_iter().unzip();
        let substring_searcher = AhoCorasick::new(substrings)
            .map_err(|error| Error::Invalid(format!("bad policy patterns: {error}")))?;
        Ok(Self {
            rule_count: patterns.len(),
            rules_by_name,
            substring_searcher,
            rules_by_substring,
            rules_without_substring,
        })
    }

    /// Returns every rule that matches `name`, and possibly others, each once.
    pub fn find_candidates(&self, name: &str) -> Vec<usize> {
        let mut substrings: Vec<_> = self
            .substring_searcher
            .find_overlapping_iter(name)
            .map(|occurrence| occurrence.pattern().as_usize())
            .collect();
        substrings.sort_unstable();
        substrings.dedup();
        let mut candidates: Vec<_> = substrings
            .into_iter()
            .map(|substring| &self.rules_by_substring[substring])
            .chain(self.rules_by_name.get(name.as_bytes()))
            .chain([&self.rules_without_substring])
            .flatten()
            .copied()
            .collect();
        candidates.sort_unstable();
        candidates.dedup();
        candidates
    }
}
