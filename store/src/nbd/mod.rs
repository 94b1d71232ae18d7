//! NBD: serving a [`Volume`](crate::volume::Volume) to the clients of one socket.
//!
//! Whoever asks for a share makes its socket, with its own rights, and hands that to the pool's server.
//! Each client has a thread there, which holds nothing that another needs while it waits for its client.

mod credentials;
mod endpoint;
#[cfg_attr(not(feature = "nbd"), path = "left_out.rs")]
mod listener;
#[cfg(feature = "nbd")]
mod negotiation;
#[cfg(feature = "nbd")]
mod replies;
#[cfg(all(test, feature = "nbd"))]
mod tests;
#[cfg(feature = "nbd")]
mod tls;
#[cfg(feature = "nbd")]
mod transmission;
#[cfg(feature = "nbd")]
mod transport;
#[cfg(feature = "nbd")]
mod wire;

pub(crate) use credentials::Credentials;
pub use endpoint::Endpoint;
pub(crate) use endpoint::{Bound, SocketFile, SocketName};
pub(crate) use listener::Listener;
