//! The one error type.

/// The result of every fallible halfwire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
///
/// [`Invalid`](Self::Invalid) and [`WrongType`](Self::WrongType) leave the data and the
/// communicator as they were. After an operation has failed, the communicator answers every later
/// call with that first error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or setting has a value that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// A tensor's element type does not suit the call.
    #[error("{0}")]
    WrongType(String),
    /// The ranks made different calls.
    #[error("{0}")]
    Mismatch(String),
    /// Other ranks did not answer in time.
    #[error("{0}")]
    Timeout(String),
    /// Another rank exited, failed or closed its communicator.
    #[error("{0}")]
    Peer(String),
    /// A library or back end that the call needs cannot be used.
    #[error("{0}")]
    Unavailable(String),
    /// A CUDA, NCCL, MPI or system call failed on this rank.
    #[error("{0}")]
    Backend(String),
    /// This rank was aborted, by an interrupt or by [`abort`](crate::Communicator::abort).
    #[error("the communicator was aborted: {}", escape_control_characters(.0))]
    Aborted(String),
    /// The communicator has been closed.
    #[error("the communicator is closed")]
    Closed,
}

/// Returns early with [`Error::Invalid`].
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Invalid(format!($($message)*)))
    };
}
pub(crate) use invalid;

/// Finds the choice that `text` names, whatever its letter case and surrounding spaces.
pub(crate) fn parse_choice<T: Copy>(
    setting_name: &str,
    text: &str,
    choices: &[(&str, T)],
) -> Result<T> {
    let is_named = |(name, _): &&(&str, T)| name.eq_ignore_ascii_case(text.trim());
    match choices.iter().find(is_named) {
        Some(&(_, choice)) => Ok(choice),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            invalid!(
                "unknown {setting_name} {text:?}: choose from {}",
                names.join(", ")
            )
        }
    }
}

/// As [`parse_choice`], among the variants of an enum.
pub(crate) fn parse_variant<T>(setting_name: &str, text: &str) -> Result<T>
where
    T: Copy + strum::VariantArray + Into<&'static str>,
{
    let choices: Vec<_> = T::VARIANTS
        .iter()
        .map(|&variant| (variant.into(), variant))
        .collect();
    parse_choice(setting_name, text, &choices)
}

/// The remedy for ranks that are not all in the operation `operation_name`.
pub(crate) fn get_ordering_advice(operation_name: &str) -> &'static str {
    match operation_name {
        "send" | "recv" => {
            "Both ranks must make matching calls in the same order, with sends and receives that \
             cross in one group()"
        }
        _ => "Every rank must make the same calls in the same order",
    }
}

/// An empty vector with capacity for `len` values. Running out of memory is an error.
pub(crate) fn try_allocate<T>(len: usize) -> Result<Vec<T>> {
    let byte_count = len.saturating_mul(size_of::<T>());
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        Error::Backend(format!("cannot allocate {byte_count} bytes: out of memory"))
    })?;
    Ok(values)
}

/// Replaces the characters of `text` that could break a log line or control a terminal with escape
/// sequences. Quotes and backslashes are kept, so escaping twice changes nothing.
pub(crate) fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        // Unicode's line and paragraph separators, and its bidirectional overrides and isolates.
        let changes_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || changes_layout {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Joins the first few of `items` with commas, and counts the rest.
pub(crate) fn join_truncated<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let escape = |item: T| escape_control_characters(&item.to_string());
    let shown: Vec<_> = items.by_ref().take(8).map(escape).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
