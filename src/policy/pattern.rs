//! One glob pattern, compiled to memory that is proportional to its length.

use globset::GlobBuilder;
use regex_automata::nfa::thompson::{self, WhichCaptures, pikevm::PikeVM};
use regex_automata::util::syntax;
use regex_syntax::hir::literal::Extractor;
use regex_syntax::hir::{Hir, HirKind};

use crate::error::{Error, Result, escape_control_characters};

/// The most memory that the automaton of one pattern may take.
const MAX_NFA_BYTES: usize = 10 << 20;
/// The most substrings into which classes and alternatives expand, for each [`SubstringSet`].
const MAX_SUBSTRING_COUNT: usize = 16;
const MAX_SUBSTRING_BYTES: usize = 256;

/// Substrings of which every matching name contains at least one.
pub(super) type SubstringSet = Vec<Box<[u8]>>;

#[derive(Debug)]
pub(super) enum Pattern {
    /// A pattern without wildcards, as the one name that it matches.
    Exact(Box<[u8]>),
    Wildcard(Box<Wildcard>),
}

#[derive(Debug)]
pub(super) struct Wildcard {
    /// Matches in time proportional to the pattern's length times the name's.
    automaton: PikeVM,
    pub substring_sets: Vec<SubstringSet>,
}

impl Pattern {
    pub fn compile(text: &str) -> Result<Self> {
        let glob = GlobBuilder::new(text)
            .backslash_escape(false)
            .build()
            .map_err(|error| build_pattern_error(&error.to_string()))?;
        let build_error = |cause: String| build_pattern_error(&format!("'{text:.200}': {cause}"));
        // `Glob::regex` is a regular expression over bytes.
        let syntax_config = syntax::Config::new().utf8(false).dot_matches_new_line(true);
        let hir = syntax::parse_with(glob.regex(), &syntax_config)
            .map_err(|error| build_error(error.to_string()))?;
        let nodes = hir.kind().subs();
        if let [_start_anchor, node, _end_anchor] = nodes
            && let HirKind::Literal(name) = node.kind()
        {
            return Ok(Self::Exact(name.0.clone()));
        }
        let nfa_config = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(Some(MAX_NFA_BYTES));
        let automaton = thompson::Compiler::new()
            .configure(nfa_config)
            .build_from_hir(&hir)
            .map_err(|error| build_error(error.to_string()))
            .and_then(|nfa| {
                PikeVM::new_from_nfa(nfa).map_err(|error| build_error(error.to_string()))
            })?;
        Ok(Self::Wildcard(Box::new(Wildcard {
            automaton,
            substring_sets: extract_substring_sets(nodes),
        })))
    }

    pub fn is_match(&self, name: &str) -> bool {
        match self {
            Self::Exact(exact_name) => **exact_name == *name.as_bytes(),
            Self::Wildcard(wildcard) => {
                let automaton = &wildcard.automaton;
                automaton.is_match(&mut automaton.create_cache(), name)
            }
        }
    }
}

fn build_pattern_error(cause: &str) -> Error {
    let cause = escape_control_characters(cause);
    Error::Invalid(format!("bad policy pattern: {cause}"))
}

/// Returns one set for each sequence of `nodes` between two wildcards.
fn extract_substring_sets(nodes: &[Hir]) -> Vec<SubstringSet> {
    let mut extractor = Extractor::new();
    extractor
        .limit_total(MAX_SUBSTRING_COUNT)
        .limit_literal_len(MAX_SUBSTRING_BYTES);
    let extract_set = |hir: &Hir| -> Option<SubstringSet> {
        let prefixes = extractor.extract(hir);
        prefixes.min_literal_len().filter(|&len| len > 0)?;
        let substrings = prefixes.literals()?.iter();
        Some(substrings.map(|prefix| prefix.as_bytes().into()).collect())
    };
    nodes
        .split(|node| extract_set(node).is_none())
        .filter_map(|sequence| extract_set(&Hir::concat(sequence.to_vec())))
        .collect()
}

/// Returns the pattern that matches only `name`.
pub(super) fn escape_name(name: &str) -> String {
    let pattern = globset::escape(name);
    // Patterns are trimmed, so braces protect whitespace at either end.
    let mut escaped = String::with_capacity(pattern.len());
    for (offset, character) in pattern.char_indices() {
        let is_at_end = offset == 0 || offset + character.len_utf8() == pattern.len();
        if is_at_end && character.is_whitespace() {
            escaped.extend(['{', character, '}']);
        } else {
            escaped.push(character);
        }
    }
    escaped
}
