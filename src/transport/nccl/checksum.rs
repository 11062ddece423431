//! Distinguishes a peer's host messages from the stale bytes that NCCL delivers when it aborts.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The bytes that follow each message.
pub(super) const CHECKSUM_BYTES: usize = size_of::<u64>();

/// By peer, the number of messages so far. It seeds each checksum, so that a repeat is invalid.
pub(super) struct Checksums {
    send_counts: Vec<u64>,
    receive_counts: Vec<u64>,
}

fn compute_next_checksum(message: &[u8], message_count: &mut u64) -> [u8; CHECKSUM_BYTES] {
    *message_count += 1;
    xxh3_64_with_seed(message, *message_count).to_le_bytes()
}

impl Checksums {
    pub fn new(rank_count: usize) -> Self {
        Self {
            send_counts: vec![0; rank_count],
            receive_counts: vec![0; rank_count],
        }
    }

    /// Fills `packed` with the next `message` to `peer` and its checksum.
    pub fn pack(&mut self, peer: usize, message: &[u8], packed: &mut [u8]) {
        let (payload, checksum) = packed.split_at_mut(message.len());
        payload.copy_from_slice(message);
        checksum.copy_from_slice(&compute_next_checksum(message, &mut self.send_counts[peer]));
    }

    /// The next message from `peer`, if the checksum of `packed` is valid.
    pub fn unpack<'a>(&mut self, peer: usize, packed: &'a [u8]) -> Option<&'a [u8]> {
        let (message, checksum) = packed.split_last_chunk()?;
        (*checksum == compute_next_checksum(message, &mut self.receive_counts[peer]))
            .then_some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_and_corrupted_messages_are_rejected() {
        let mut sender = Checksums::new(2);
        let mut receiver = Checksums::new(2);
        let [first, _, mut third, fourth] = [(); 4].map(|()| {
            let mut packed = [0; 5 + CHECKSUM_BYTES];
            sender.pack(1, b"codes", &mut packed);
            packed
        });
        third[2] ^= 1;
        let received = [&first, &first, &third, &fourth].map(|packed| receiver.unpack(0, packed));
        assert_eq!(received, [Some(&b"codes"[..]), None, None, Some(b"codes")]);
    }
}
