//! NBD: serving a [`Volume`](crate::volume::Volume) to the clients of one socket.
//!
//! Whoever asks for a share makes its socket, with its own rights, and hands that to the pool's server.
//! Each client has a thread there, which holds nothing that another needs while it waits for its client.

mod endpoint;
mod listener;
mod negotiation;
mod replies;
#[cfg(test)]
mod tests;
mod tls;
mod transmission;
mod transport;
mod wire;

pub use endpoint::Endpoint;
pub(crate) use endpoint::{Bound, SocketFile, SocketName};
pub(crate) use listener::{Export, Listener, Timeouts};
pub(crate) use tls::Credentials;
