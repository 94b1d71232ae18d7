//! Blocks: compress, seal, checksum and place; and back again.

mod codec;
mod pipeline;
mod read;
mod write;

pub(crate) use codec::{Compression, decompress};
pub(crate) use pipeline::Pipeline;
pub(crate) use read::{
    matches_checksum, read_block, read_erasable_block, read_records, read_unpinned_block,
    read_unpinned_records, slots, verify_records,
};
pub(crate) use write::{BlockWriter, Contents, Encoding, Sealed, batch_bytes, is_zero};
