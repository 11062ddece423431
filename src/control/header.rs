//! Transfers the headers that ranks compare at the start of a call.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;

use crate::error::Result;
use crate::transport::endpoint::{ByteExchange, Endpoint};
use crate::transport::request::{CONTROL_TAG, RequestBatch};

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// Of the call's signature.
    pub digest: u128,
    /// A value that the call gathers with the check, such as a row count.
    pub payload: u64,
}

impl Header {
    pub(super) const BYTES: usize = size_of::<u128>() + size_of::<u64>();

    fn read(exchange: &ByteExchange, source_index: usize) -> Option<Self> {
        let mut bytes = exchange.get_received(source_index)?;
        let mut next_byte = |_| bytes.next().expect("the message has `BYTES` bytes");
        Some(Self {
            digest: u128::from_le_bytes(std::array::from_fn(&mut next_byte)),
            payload: u64::from_le_bytes(std::array::from_fn(next_byte)),
        })
    }
}

/// Memory through which ranks pass headers without messages. A rank's nth header to a peer is
/// compared with that peer's nth header to it.
pub(crate) trait HeaderMailbox: Send + Sync {
    fn post(&self, peer: usize, header: Header);

    /// The header of `peer` that matches the last one posted to it.
    fn get_reply(&self, peer: usize) -> Option<Header>;

    /// The header of `peer` that will match the next one posted to it.
    fn peek_next(&self, peer: usize) -> Option<Header>;
}

/// Sends headers through a mailbox if there is one, and otherwise as messages.
#[derive(Default)]
pub(super) struct HeaderChannel {
    pub mailbox: Option<Arc<dyn HeaderMailbox>>,
    /// By peer, the receive of its next header, if `peek_next` has posted that early.
    early_receives: BTreeMap<usize, ByteExchange>,
}

/// Headers that have been sent to some peers, and their replies.
pub(super) enum HeaderExchange {
    Mailbox(Arc<dyn HeaderMailbox>),
    /// `exchange` receives from the peers that are not in `early_receives`.
    Messages {
        exchange: ByteExchange,
        early_receives: BTreeMap<usize, ByteExchange>,
    },
}

impl HeaderChannel {
    /// Sends each of the sorted `peers` its header.
    pub fn post(
        &mut self,
        endpoint: &mut Endpoint,
        peers: &[usize],
        headers: impl Iterator<Item = Header>,
    ) -> Result<HeaderExchange> {
        if let Some(mailbox) = &self.mailbox {
            endpoint.get_transport()?;
            for (&peer, header) in peers.iter().zip(headers) {
                mailbox.post(peer, header);
            }
            return Ok(HeaderExchange::Mailbox(mailbox.clone()));
        }
        let mut payload = Vec::with_capacity(Header::BYTES * peers.len());
        for header in headers {
            payload.extend(header.digest.to_le_bytes());
            payload.extend(header.payload.to_le_bytes());
        }
        let early_receives: BTreeMap<_, _> = peers
            .iter()
            .filter_map(|peer| self.early_receives.remove_entry(peer))
            .collect();
        let mut sources = peers.to_vec();
        sources.retain(|peer| !early_receives.contains_key(peer));
        let exchange =
            endpoint.sendrecv_bytes(CONTROL_TAG, peers, &payload, &sources, Header::BYTES)?;
        Ok(HeaderExchange::Messages {
            exchange,
            early_receives,
        })
    }

    /// The headers that `peers` have sent, and that this rank has not yet answered.
    pub fn peek_next(&mut self, endpoint: &mut Endpoint, peers: &[usize]) -> Result<Vec<Header>> {
        if let Some(mailbox) = &self.mailbox {
            return Ok(peers
                .iter()
                .filter_map(|&peer| mailbox.peek_next(peer))
                .collect());
        }
        for &peer in peers {
            if let Entry::Vacant(entry) = self.early_receives.entry(peer) {
                entry.insert(endpoint.receive_bytes(CONTROL_TAG, &[peer], Header::BYTES)?);
            }
        }
        endpoint.poll()?;
        Ok(self
            .early_receives
            .values()
            .filter_map(|receive| Header::read(receive, 0))
            .collect())
    }
}

impl HeaderExchange {
    /// The reply of `peer`, which is at `index` among the peers, if it has arrived.
    pub fn get_reply(&self, index: usize, peer: usize) -> Option<Header> {
        match self {
            Self::Mailbox(mailbox) => mailbox.get_reply(peer),
            Self::Messages {
                exchange,
                early_receives,
            } => match early_receives.get(&peer) {
                Some(receive) => Header::read(receive, 0),
                None => Header::read(exchange, index - early_receives.range(..peer).count()),
            },
        }
    }

    /// The messages of the exchange, unless it uses a mailbox.
    pub fn list_batches(&self) -> Option<impl Iterator<Item = &RequestBatch> + Clone> {
        let Self::Messages {
            exchange,
            early_receives,
        } = self
        else {
            return None;
        };
        Some(
            [exchange]
                .into_iter()
                .chain(early_receives.values())
                .map(|exchange| &*exchange.batch),
        )
    }
}
