use globset::GlobBuilder;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn generate_text(tokens: &'static [&str], max_len: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(select(tokens), 0..=max_len).prop_map(|tokens| tokens.concat())
}

fn generate_pattern() -> impl Strategy<Value = String> {
    const TOKENS: &[&str] = &[
        "a", "b", "1", ".", "/", "é", "\\", "*", "*", "*", "**", "?", "[0-3]", "[!a]", "[*]",
        "[a-z]", "{a,b1}", "{,a}", "{a*,.}", "[", "}",
    ];
    generate_text(TOKENS, 4)
}

fn generate_name() -> impl Strategy<Value = String> {
    const TOKENS: &[&str] = &[
        "a", "a", "b", "1", ".", "/", "é", "\\", "*", "\n", " ", "\u{a0}", "{", "]",
    ];
    generate_text(TOKENS, 4)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::with_cases(128) })]

    #[test]
    fn get_equals_the_last_match_of_globset(
        rules in prop::collection::vec((generate_pattern(), select(&Compression::ALL[..])), 0..16),
        names in prop::collection::vec(generate_name(), 24),
    ) {
        let mut policy = Policy::new(Compression::Fp16);
        let mut expected = vec![Compression::Fp16; names.len()];
        for (pattern, format) in rules {
            let glob = GlobBuilder::new(&pattern).backslash_escape(false).build();
            prop_assert_eq!(policy.set(&pattern, format).is_ok(), glob.is_ok());
            let Ok(glob) = glob else { continue };
            let matcher = glob.compile_matcher();
            for (name, expected) in names.iter().zip(&mut expected) {
                if matcher.is_match(name) {
                    *expected = format;
                }
                prop_assert_eq!(policy.get(name)?, *expected, "{:?} after {:?}", name, pattern);
            }
        }
    }

    #[test]
    fn set_exact_matches_only_its_name(name in generate_name(), other_name in generate_name()) {
        let mut policy = Policy::new(Compression::Fp16);
        policy.set_exact(&name, Compression::Int8)?;
        prop_assert_eq!(policy.get(&name)?, Compression::Int8);
        for other_name in [&*other_name, name.trim()] {
            prop_assert_eq!(policy.get(other_name)? == Compression::Int8, other_name == name);
        }
    }
}

#[test]
fn index_selects_one_candidate_among_rules_with_shared_substrings() -> Result<()> {
    let patterns = (0..3000)
        .map(|layer| Pattern::compile(&format!("*.{{layers,h}}.{layer}.*.projection.weight")))
        .collect::<Result<Vec<_>>>()?;
    let index = RuleIndex::build(&patterns.iter().collect::<Vec<_>>())?;
    assert_eq!(index.find_candidates("m.h.77.mlp.projection.weight"), [77]);
    Ok(())
}

#[test]
fn lookup_cache_is_bounded() -> Result<()> {
    let mut policy = Policy::new(Compression::Fp16);
    policy.set("step.7", Compression::None)?;
    for step in 0..MIN_CACHE_CAPACITY + 10 {
        policy.get(&format!("step.{step}"))?;
    }
    assert!(lock(&policy.cache).len() <= MIN_CACHE_CAPACITY);
    assert_eq!(policy.get("step.7")?, Compression::None);
    Ok(())
}
