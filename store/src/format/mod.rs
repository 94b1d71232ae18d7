//! Every byte layout.

mod cipher;

pub use cipher::Cipher;
