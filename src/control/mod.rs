//! Agreement among ranks, over any host transport: that they make the same call, how they differ if
//! not, and which of them has failed or exited.

mod channel;
mod check;
mod header;
mod mismatch;
mod monitor;
pub(crate) mod signature;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use self::channel::ControlChannel;
pub(crate) use self::check::SignatureCheck;
pub(crate) use self::header::{Header, HeaderMailbox};
