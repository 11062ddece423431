//! Ranks as threads of one process. Whichever side of a message comes second copies it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::{Incoming, Outgoing, Traits, Transport};
use crate::error::Result;
use crate::sync::lock;

/// The unmatched messages of one sender, receiver and tag. One side is always empty.
#[derive(Default)]
struct Queue {
    sends: VecDeque<Outgoing>,
    receives: VecDeque<Incoming>,
}

#[derive(Default)]
struct ReceiveQueues {
    /// By sender and tag.
    queues: Mutex<HashMap<(usize, u8), Queue>>,
    is_closed: AtomicBool,
}

pub(crate) struct ThreadTransport {
    rank: usize,
    receivers: Arc<[ReceiveQueues]>,
}

impl ThreadTransport {
    pub fn create_all(size: usize) -> impl Iterator<Item = Self> {
        let receivers: Arc<[ReceiveQueues]> = (0..size).map(|_| ReceiveQueues::default()).collect();
        (0..size).map(move |rank| Self {
            rank,
            receivers: receivers.clone(),
        })
    }

    /// Enqueues one side of a message with `add`, and delivers it if the other side is there.
    fn match_message(
        &self,
        source: usize,
        destination: usize,
        tag: u8,
        add: impl FnOnce(&mut Queue),
    ) {
        let mut queues = lock(&self.receivers[destination].queues);
        if self.receivers[source].is_closed.load(SeqCst)
            || self.receivers[destination].is_closed.load(SeqCst)
        {
            return;
        }
        let queue = queues.entry((source, tag)).or_default();
        add(queue);
        if queue.sends.is_empty() || queue.receives.is_empty() {
            return;
        }
        let pair = queue.sends.pop_front().zip(queue.receives.pop_front());
        drop(queues);
        if let Some((send, mut receive)) = pair
            && let Some(target) = receive.get_mut(..send.len())
        {
            target.copy_from_slice(&send);
            receive.finish();
            send.finish();
        }
    }
}

impl Transport for ThreadTransport {
    fn name(&self) -> &str {
        "threads"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.receivers.len()
    }

    fn traits(&self) -> Traits {
        Traits {
            message_bytes: 512 << 10,
            polled: false,
            any_thread: true,
            short_messages: true,
            notices_exits: true,
            independent: true,
        }
    }

    fn post(&mut self, sends: Vec<Outgoing>, receives: Vec<Incoming>) -> Result<()> {
        for send in sends {
            self.match_message(self.rank, send.peer(), send.tag(), |queue| {
                queue.sends.push_back(send)
            });
        }
        for receive in receives {
            self.match_message(receive.peer(), self.rank, receive.tag(), |queue| {
                queue.receives.push_back(receive)
            });
        }
        Ok(())
    }
}

impl Drop for ThreadTransport {
    fn drop(&mut self) {
        self.receivers[self.rank].is_closed.store(true, SeqCst);
        for (destination, receiver) in self.receivers.iter().enumerate() {
            // Dropping a message fails it.
            lock(&receiver.queues)
                .retain(|&(source, _), _| source != self.rank && destination != self.rank);
        }
    }
}
