//! Chooses each tensor's format.

mod index;
mod pattern;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use self::index::RuleIndex;
use self::pattern::{Pattern, escape_name};
use crate::error::{Error, Result, invalid, join_truncated};
use crate::format::Compression;
use crate::sync::lock;
use crate::tensor::Tensor;

/// The lookup cache holds this many names, or as many as there are rules. It is emptied when full,
/// so that names which change with every step do not accumulate.
const MIN_CACHE_CAPACITY: usize = 1 << 16;

/// Formats by tensor name: a default, and glob patterns of which the last match wins.
///
/// `*` matches any text, dots included; `?`, `[0-3]` and `{a,b}` work as in a shell. A pattern
/// that has never matched a name is rejected as a typing error. If a call holds only
/// some of the tensors, first show the policy all their names with [`check`](Self::check).
///
/// ```
/// # use halfwire::{Compression, Policy};
/// let mut policy = Policy::new(Compression::Fp16);
/// policy.set("*.bias", Compression::None)?;
/// assert_eq!(policy.get("head.bias")?, Compression::None);
/// assert_eq!(policy.get("head.weight")?, Compression::Fp16);
/// # Ok::<(), halfwire::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Policy {
    default: Compression,
    /// In the order in which each pattern was first set.
    rules: Vec<Rule>,
    rules_by_pattern: HashMap<Arc<str>, usize>,
    next_priority: u64,
    /// Covers a prefix of `rules`. A lookup tries each of the remaining rules.
    index: OnceLock<Result<Arc<RuleIndex>>>,
    /// The results of `get` since the last `set`.
    cache: Mutex<HashMap<Box<str>, Compression>>,
}

#[derive(Debug)]
struct Rule {
    text: Arc<str>,
    pattern: Arc<Pattern>,
    compression: Compression,
    /// Of the rules that match a name, the one with the highest priority applies.
    priority: u64,
    has_matched: AtomicBool,
}

impl Policy {
    /// A policy that gives every tensor `default`.
    pub fn new(default: Compression) -> Self {
        Self {
            default,
            ..Self::default()
        }
    }

    /// Adds a rule that wins over all earlier ones. Call it between steps, on every rank.
    pub fn set(&mut self, pattern: &str, compression: Compression) -> Result<()> {
        self.upsert_rule(pattern, compression).map(drop)
    }

    /// Adds a rule for the tensor called exactly `name`, which is known to exist.
    pub(crate) fn set_exact(&mut self, name: &str, compression: Compression) -> Result<()> {
        let rule = self.upsert_rule(&escape_name(name), compression)?;
        self.rules[rule].has_matched.store(true, Relaxed);
        Ok(())
    }

    /// Gives `pattern` its format and the highest priority, and returns its index in `rules`.
    fn upsert_rule(&mut self, pattern: &str, compression: Compression) -> Result<usize> {
        let text = pattern.trim();
        let priority = self.next_priority;
        self.next_priority += 1;
        self.cache = Mutex::default();
        if let Some(&rule) = self.rules_by_pattern.get(text) {
            self.rules[rule].compression = compression;
            self.rules[rule].priority = priority;
            return Ok(rule);
        }
        let rule = self.rules.len();
        let text = Arc::<str>::from(text);
        self.rules.push(Rule {
            text: text.clone(),
            pattern: Arc::new(Pattern::compile(&text)?),
            compression,
            priority,
            has_matched: AtomicBool::new(false),
        });
        self.rules_by_pattern.insert(text, rule);
        // Rebuilding the index after every new rule would make alternating `set` and `get`
        // quadratic. The square root balances rebuilding against trying the unindexed rules.
        if let Some(Ok(index)) = self.index.get()
            && rule - index.rule_count >= rule.isqrt()
        {
            self.index.take();
        }
        Ok(rule)
    }

    /// The format of tensors that no pattern matches.
    pub fn default_compression(&self) -> Compression {
        self.default
    }

    /// The patterns and their formats, from the weakest to the strongest.
    pub fn rules(&self) -> impl Iterator<Item = (&str, Compression)> {
        let mut rules: Vec<_> = self.rules.iter().collect();
        rules.sort_unstable_by_key(|rule| rule.priority);
        rules
            .into_iter()
            .map(|rule| (&*rule.text, rule.compression))
    }

    /// The format of the tensor called `name`.
    pub fn get(&self, name: &str) -> Result<Compression> {
        if let Some(&compression) = lock(&self.cache).get(name) {
            return Ok(compression);
        }
        let compression = self
            .find_matching_rules(name)?
            .into_iter()
            .map(|rule| &self.rules[rule])
            .max_by_key(|rule| rule.priority)
            .map_or(self.default, |rule| rule.compression);
        let mut cache = lock(&self.cache);
        if cache.len() >= self.rules.len().max(MIN_CACHE_CAPACITY) {
            cache.clear();
        }
        cache.insert(name.into(), compression);
        Ok(compression)
    }

    /// Fails if a pattern matches none of `names`.
    pub fn check<S: AsRef<str>>(&self, names: &[S]) -> Result<()> {
        let mut matched = vec![false; self.rules.len()];
        for name in names {
            for rule in self.find_matching_rules(name.as_ref())? {
                matched[rule] = true;
            }
        }
        match matched.iter().position(|matched| !matched) {
            Some(rule) => Err(self.rules[rule].build_unmatched_error(names.iter().map(S::as_ref))),
            None => Ok(()),
        }
    }

    fn find_matching_rules(&self, name: &str) -> Result<Vec<usize>> {
        let index = self.index.get_or_init(|| {
            let patterns: Vec<_> = self.rules.iter().map(|rule| &*rule.pattern).collect();
            RuleIndex::build(&patterns).map(Arc::new)
        });
        let index = index.as_ref().map_err(Error::clone)?;
        let mut matches = index.find_candidates(name);
        matches.extend(index.rule_count..self.rules.len());
        matches.retain(|&rule| self.rules[rule].pattern.is_match(name));
        for &rule in &matches {
            self.rules[rule].has_matched.store(true, Relaxed);
        }
        Ok(matches)
    }

    fn select_formats(&self, names: &[Option<&str>]) -> Result<Vec<Compression>> {
        let select_format = |(index, name): (usize, &Option<&str>)| match name {
            _ if self.rules.is_empty() => Ok(self.default),
            Some(name) => self.get(name),
            None => {
                invalid!("a policy chooses by name, but tensor {index} has none: name the tensors")
            }
        };
        let formats = names
            .iter()
            .enumerate()
            .map(select_format)
            .collect::<Result<_>>()?;
        match self
            .rules
            .iter()
            .find(|rule| !rule.has_matched.load(Relaxed))
        {
            Some(rule) if !names.is_empty() => {
                Err(rule.build_unmatched_error(names.iter().flatten().copied()))
            }
            _ => Ok(formats),
        }
    }
}

impl Rule {
    fn build_unmatched_error<'a>(&self, names: impl Iterator<Item = &'a str>) -> Error {
        Error::Invalid(format!(
            "the policy pattern {:?} matches no tensor; the names are {}",
            self.text,
            join_truncated(names)
        ))
    }
}

impl Clone for Policy {
    fn clone(&self) -> Self {
        let copy = |rule: &Rule| Rule {
            text: rule.text.clone(),
            pattern: rule.pattern.clone(),
            priority: rule.priority,
            compression: rule.compression,
            has_matched: rule.has_matched.load(Relaxed).into(),
        };
        Self {
            default: self.default,
            rules: self.rules.iter().map(copy).collect(),
            rules_by_pattern: self.rules_by_pattern.clone(),
            next_priority: self.next_priority,
            index: self.index.clone(),
            cache: Mutex::default(),
        }
    }
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        self.default == other.default && self.rules().eq(other.rules())
    }
}

/// The formats of a call's tensors. Calls take anything that converts into it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Formats<'a> {
    /// One format for all tensors.
    All(Compression),
    /// One format for each tensor, in order.
    Each(&'a [Compression]),
    /// Formats by the tensors' names.
    Policy(&'a Policy),
}

impl Formats<'_> {
    pub(crate) fn of_names(self, names: &[Option<&str>]) -> Result<Vec<Compression>> {
        match self {
            Self::All(format) => Ok(vec![format; names.len()]),
            Self::Each(formats) if formats.len() == names.len() => Ok(formats.to_vec()),
            Self::Each(formats) => invalid!(
                "got {} formats for {} tensors: give one for each, or one for all",
                formats.len(),
                names.len()
            ),
            Self::Policy(policy) => policy.select_formats(names),
        }
    }

    pub(crate) fn of_tensors(self, tensors: &[Tensor<'_>]) -> Result<Vec<Compression>> {
        let names: Vec<_> = tensors.iter().map(|t| t.name.as_deref()).collect();
        self.of_names(&names)
    }
}

impl From<Compression> for Formats<'_> {
    fn from(format: Compression) -> Self {
        Self::All(format)
    }
}

impl<'a> From<&'a [Compression]> for Formats<'a> {
    fn from(formats: &'a [Compression]) -> Self {
        Self::Each(formats)
    }
}

impl<'a, const N: usize> From<&'a [Compression; N]> for Formats<'a> {
    fn from(formats: &'a [Compression; N]) -> Self {
        Self::Each(formats)
    }
}

impl<'a> From<&'a Policy> for Formats<'a> {
    fn from(policy: &'a Policy) -> Self {
        Self::Policy(policy)
    }
}
