//! Reads environment variables.

/// Returns the variable `name` without surrounding spaces. An empty one counts as unset.
pub(crate) fn read_variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
