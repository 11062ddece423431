//! Exchanges the ranks' status during GPU set-up, so that all of them take the same decisions.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::state::CommunicatorState;
use crate::error::{Error, Result};

/// The operation name of GPU set-up in messages.
pub(super) const GPU_SETUP: &str = "GPU set-up (the first GPU call needs every rank)";

/// Every status is padded to this length, because a receive must know it in advance.
const STATUS_BYTES: usize = 512;

/// Leaves space in a status for the fields beside an error message.
const MAX_ERROR_BYTES: usize = STATUS_BYTES - 64;

/// Returns every rank's `status`. `max_timeout` can shorten the wait. The caller must fail the
/// communicator after an error.
pub(super) fn all_gather_status<T>(
    state: &CommunicatorState,
    status: &T,
    max_timeout: Duration,
) -> Result<Vec<T>>
where
    T: BorshSerialize + BorshDeserialize,
{
    let to_error = |error| Error::Backend(format!("{GPU_SETUP}: invalid status: {error}"));
    let mut bytes = [0; STATUS_BYTES];
    status.serialize(&mut &mut bytes[..]).map_err(to_error)?;
    let bytes_by_rank =
        state
            .lock_control_channel()
            .all_gather_bytes(GPU_SETUP, &bytes, max_timeout)?;
    bytes_by_rank
        .iter()
        .map(|bytes| T::deserialize(&mut &bytes[..]).map_err(to_error))
        .collect()
}

/// The message of `error`, truncated to fit into a status.
pub(super) fn describe_error(error: &Error) -> String {
    let mut message = error.to_string();
    message.truncate(message.floor_char_boundary(MAX_ERROR_BYTES));
    message
}

/// The first of the ranks' error messages, after the words "on rank N:".
pub(super) fn find_first_error<'a>(
    errors_by_rank: impl Iterator<Item = Option<&'a String>>,
) -> Option<String> {
    errors_by_rank
        .enumerate()
        .find_map(|(rank, message)| Some(format!("on rank {rank}: {}", message?)))
}

/// Fails on every rank if `result` is an error on any. The communicator stays usable.
pub(super) fn check_all_succeeded<T>(state: &CommunicatorState, result: Result<T>) -> Result<T> {
    let message = result.as_ref().err().map(describe_error);
    let messages = state.run_or_fail(|| all_gather_status(state, &message, Duration::MAX))?;
    match find_first_error(messages.iter().map(Option::as_ref)) {
        Some(reason) => Err(Error::Unavailable(format!("GPU set-up failed {reason}"))),
        None => result,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::control::ControlChannel;
    use crate::control::tests::{create_error_state, run_on_ranks};
    use crate::plan::topology::Topology;
    use crate::transport::TransportKind;

    #[test]
    fn long_error_of_one_rank_is_truncated_and_returned_on_all() {
        run_on_ranks(3, |transport, rank| {
            let error_state = create_error_state(rank);
            let channel = ControlChannel::new(Box::new(transport), Arc::clone(&error_state));
            let state = CommunicatorState::new(
                Topology::new(rank, &[0; 3]),
                TransportKind::Other,
                error_state,
                channel,
            );
            let result = if rank == 1 {
                Err(Error::Backend("€".repeat(1000)))
            } else {
                Ok(())
            };
            let expected = format!(
                "GPU set-up failed on rank 1: {}",
                "€".repeat(MAX_ERROR_BYTES / 3)
            );
            assert_eq!(
                check_all_succeeded(&state, result),
                Err(Error::Unavailable(expected))
            );
            assert_eq!(check_all_succeeded(&state, Ok(rank)), Ok(rank));
        });
    }
}
