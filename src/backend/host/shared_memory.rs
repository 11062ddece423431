//! A memory segment that all ranks of one host map. It holds their scratch, signals and headers.
//!
//! The segment is an anonymous file of rank 0, so nothing is left behind however the ranks exit.

use std::ffi::CString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use memmap2::MmapRaw;

use crate::buffer::BufferRange;
use crate::control::{ControlChannel, Header, HeaderMailbox};
use crate::error::Result;
use crate::plan::scratch::{PIPELINE_DEPTH, ScratchLayout, SharedScratch};
use crate::schedule::link::Signal;
use crate::timeout::deadline::START_UP;

/// Everything that one rank publishes to one other, in cache lines that only the first writes.
#[repr(C, align(128))]
struct PeerFlags {
    /// By pipeline slot and [`Signal`].
    signal_counts: [[AtomicU64; 2]; PIPELINE_DEPTH],
    header_count: AtomicU64,
    /// The last two, by parity. No rank posts a third before its peer has read the first.
    headers: [[AtomicU64; 3]; 2],
}

pub(super) struct SharedMemorySegment {
    pub scratch: SharedScratch,
    /// A `PeerFlags` for each writer and reader.
    flags: BufferRange,
    rank: usize,
    size: usize,
    _mapping: MmapRaw,
}

impl SharedMemorySegment {
    /// A collective that maps the segment on every rank, and makes `channel` pass its headers through
    /// it. If some rank cannot map it, as in a separate container, all ranks get `None`.
    pub fn connect(
        channel: &mut ControlChannel,
        layout: ScratchLayout,
    ) -> Result<Option<Arc<Self>>> {
        let size = channel.endpoint.size;
        let scratch_bytes = size * layout.total_bytes();
        let Some(mapping) = map_on_all_ranks(
            channel,
            scratch_bytes + size * size * size_of::<PeerFlags>(),
        )?
        else {
            return Ok(None);
        };
        // SAFETY: the range is that of `mapping`, which the segment owns.
        let memory =
            unsafe { BufferRange::from_raw_parts(mapping.as_mut_ptr() as usize, mapping.len()) };
        let flags = memory.skip(scratch_bytes);
        assert!(flags.address().is_multiple_of(align_of::<PeerFlags>()));
        let segment = Arc::new(Self {
            scratch: SharedScratch {
                layout,
                memory: memory.prefix(scratch_bytes),
            },
            flags,
            rank: channel.endpoint.rank,
            size,
            _mapping: mapping,
        });
        channel.use_header_mailbox(segment.clone());
        Ok(Some(segment))
    }

    fn get_flags(&self, writer: usize, reader: usize) -> &PeerFlags {
        let range = self
            .flags
            .element(writer * self.size + reader, size_of::<PeerFlags>());
        // SAFETY: `range` is aligned and inside the mapping. `PeerFlags` has only atomics, for which
        // any bytes are valid.
        unsafe { &*(range.address() as *const PeerFlags) }
    }

    fn get_signal_count(
        &self,
        writer: usize,
        reader: usize,
        slot: usize,
        signal: Signal,
    ) -> &AtomicU64 {
        &self.get_flags(writer, reader).signal_counts[slot][signal as usize]
    }

    /// Sends `signal`, and makes this rank's earlier writes visible to `peer`.
    pub fn signal(&self, peer: usize, slot: usize, signal: Signal) {
        let count = self.get_signal_count(self.rank, peer, slot, signal);
        count.store(count.load(Relaxed) + 1, Release);
    }

    /// Whether `peer` has filled what this rank has not drained, or drained all that it has filled.
    pub fn has_signaled(&self, peer: usize, slot: usize, signal: Signal) -> bool {
        let peer_count = self
            .get_signal_count(peer, self.rank, slot, signal)
            .load(Acquire);
        let get_local_count = |signal| {
            self.get_signal_count(self.rank, peer, slot, signal)
                .load(Relaxed)
        };
        match signal {
            Signal::Filled => peer_count > get_local_count(Signal::Drained),
            Signal::Drained => peer_count == get_local_count(Signal::Filled),
        }
    }

    fn count_posted_headers(&self, peer: usize) -> u64 {
        self.get_flags(self.rank, peer).header_count.load(Relaxed)
    }

    /// The header of `peer` with this `sequence_number`, if it has been posted. The first has 1.
    fn read_header(&self, peer: usize, sequence_number: u64) -> Option<Header> {
        let flags = self.get_flags(peer, self.rank);
        (flags.header_count.load(Acquire) >= sequence_number).then(|| {
            let words = flags.headers[sequence_number as usize % 2].each_ref();
            let [low, high, payload] = words.map(|word| word.load(Relaxed));
            Header {
                digest: u128::from(high) << 64 | u128::from(low),
                payload,
            }
        })
    }
}

impl HeaderMailbox for SharedMemorySegment {
    fn post(&self, peer: usize, header: Header) {
        let flags = self.get_flags(self.rank, peer);
        let sequence_number = self.count_posted_headers(peer) + 1;
        let words = [
            header.digest as u64,
            (header.digest >> 64) as u64,
            header.payload,
        ];
        for (target, word) in flags.headers[sequence_number as usize % 2]
            .iter()
            .zip(words)
        {
            target.store(word, Relaxed);
        }
        flags.header_count.store(sequence_number, Release);
    }

    fn get_reply(&self, peer: usize) -> Option<Header> {
        self.read_header(peer, self.count_posted_headers(peer))
    }

    fn peek_next(&self, peer: usize) -> Option<Header> {
        self.read_header(peer, self.count_posted_headers(peer) + 1)
    }
}

/// How another process finds an anonymous file.
#[derive(borsh::BorshSerialize, borsh::BorshDeserialize)]
struct FileLocator {
    process_id: u32,
    /// -1 if there is no file.
    descriptor: i32,
    /// A random part of the file's name.
    nonce: u64,
}

impl FileLocator {
    fn map(&self) -> io::Result<MmapRaw> {
        let path = format!("/proc/{}/fd/{}", self.process_id, self.descriptor);
        // On another machine, or in another container, this path belongs to some other file.
        if *fs::read_link(&path)?.as_os_str()
            != *format!("/memfd:halfwire-{:x} (deleted)", self.nonce)
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)
    }
}

fn create_anonymous_file(nonce: u64, byte_count: usize) -> io::Result<File> {
    let name = CString::new(format!("halfwire-{nonce:x}"))?;
    // SAFETY: `name` is NUL-terminated.
    let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `descriptor` is new, and has no other owner.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(byte_count as u64).map(|()| file)
}

fn map_on_all_ranks(channel: &mut ControlChannel, byte_count: usize) -> Result<Option<MmapRaw>> {
    let nonce = RandomState::new().hash_one(());
    let file = (channel.endpoint.rank == 0)
        .then(|| create_anonymous_file(nonce, byte_count).ok())
        .flatten();
    let locator = FileLocator {
        process_id: std::process::id(),
        descriptor: file.as_ref().map_or(-1, File::as_raw_fd),
        nonce,
    };
    let locator_bytes = borsh::to_vec(&locator).expect("writing to a `Vec` cannot fail");
    let locators = channel.all_gather_bytes(START_UP, &locator_bytes, Duration::MAX)?;
    let mapping = borsh::from_slice(&locators[0]).and_then(|locator: FileLocator| locator.map());
    let mapping = mapping
        .inspect_err(|error| log::debug!("no shared memory: {error}"))
        .ok();
    let mapping = mapping.filter(|mapping| mapping.len() == byte_count);
    // `file` stays open until every rank has tried to map it.
    let is_mapped_by_rank =
        channel.all_gather_bytes(START_UP, &[mapping.is_some().into()], Duration::MAX)?;
    Ok(mapping.filter(|_| {
        is_mapped_by_rank
            .iter()
            .all(|is_mapped| is_mapped[..] == [1])
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::tests::{assert_probe_leaves_header, create_error_state, run_on_ranks};
    use crate::plan::topology::Topology;

    #[test]
    fn probe_of_the_mailbox_leaves_the_header_for_the_check() {
        run_on_ranks(3, |transport, rank| {
            let mut channel = ControlChannel::new(Box::new(transport), create_error_state(rank));
            let layout = ScratchLayout::with_budget(&Topology::new(rank, &[0; 3]), 0, 0);
            assert!(
                SharedMemorySegment::connect(&mut channel, layout)
                    .unwrap()
                    .is_some()
            );
            assert_probe_leaves_header(&mut channel);
        });
    }
}
