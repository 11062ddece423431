//! One call's signals through shared memory.

use super::call_check::CallCheck;
use super::shared_memory::SharedMemorySegment;
use crate::error::Result;
use crate::schedule::link::{PeerMemoryLink, Signal};

pub(super) struct SharedMemoryLink<'a> {
    pub check: CallCheck<'a>,
    pub segment: &'a SharedMemorySegment,
}

impl PeerMemoryLink for SharedMemoryLink<'_> {
    fn signal(&mut self, slot: usize, signal: Signal, peers: impl Iterator<Item = usize>) {
        peers.for_each(|peer| self.segment.signal(peer, slot, signal));
    }

    fn wait_for_signal(
        &mut self,
        slot: usize,
        signal: Signal,
        peers: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let has_signaled = |peer| self.segment.has_signaled(peer, slot, signal);
        // Filling a drained send buffer writes to no tensor, so it need not wait for the check.
        if signal == Signal::Drained && peers.clone().all(has_signaled) {
            return Ok(());
        }
        self.check.finish()?;
        let deadline = self.check.start_deadline();
        self.check
            .channel
            .wait_for_peers(peers, has_signaled, deadline)
    }

    fn finish(&mut self) -> Result<()> {
        self.check.finish()
    }
}
