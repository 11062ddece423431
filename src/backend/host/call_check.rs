//! One call's signature check on the host transport, which overlaps with the call's first encoding.

use std::sync::MutexGuard;

use crate::backend::state::CommunicatorState;
use crate::control::{ControlChannel, SignatureCheck};
use crate::error::Result;
use crate::plan::call::Call;
use crate::timeout::deadline::Deadline;

pub(super) struct CallCheck<'a> {
    /// Locked for the whole call, which also gives the call exclusive use of the host's scratch.
    pub channel: MutexGuard<'a, ControlChannel>,
    state: &'a CommunicatorState,
    call: &'a Call,
    pending_check: Option<SignatureCheck>,
}

impl<'a> CallCheck<'a> {
    /// Sends the digest of `call` to its peers.
    pub fn start(state: &'a CommunicatorState, call: &'a Call) -> Result<Self> {
        state.error_state.check()?;
        let mut channel = state.lock_control_channel();
        let check = channel.start_check(
            state.list_call_peers(call),
            &|peer| state.get_signature(call, peer),
            0,
        )?;
        Ok(Self {
            channel,
            state,
            call,
            pending_check: Some(check),
        })
    }

    pub fn is_pending(&self) -> bool {
        self.pending_check.is_some()
    }

    /// Waits for the peers' digests, unless that has been done, and fails if one differs.
    pub fn finish(&mut self) -> Result<()> {
        let Some(check) = self.pending_check.take() else {
            return Ok(());
        };
        self.channel
            .finish_check(&check, self.call.name(), &|peer| {
                self.state.get_signature(self.call, peer)
            })
    }

    pub fn start_deadline(&self) -> Deadline<'a> {
        self.state.start_deadline(self.call.name())
    }
}
