//! The backends that use the host transport: one for CPU tensors, and one that stages GPU tensors.

mod call_check;
mod cpu;
mod message_link;
mod shared_memory;
mod shared_memory_link;
mod staged;

pub(super) use self::cpu::HostBackend;
pub(super) use self::staged::StagedBackend;
