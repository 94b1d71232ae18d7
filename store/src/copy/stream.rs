//! Writing one file's contents to a stream.

use std::io::Write;

use super::export_batches::{Batches, Consumer, Run};
use crate::format::ids::Ino;
use crate::format::inode::Inode;
use crate::fs::Fs;
use crate::tree::Value;
use crate::{Error, Progress, Result};

static ZEROS: [u8; 64 << 10] = [0; _];

struct Sink<'a> {
    stream: &'a mut dyn Write,
    position: u64,
    progress: &'a Progress,
}

impl Sink<'_> {
    /// Writes `bytes` at `offset`, and zeros for the hole before them.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        while self.position < offset {
            self.write(self.position, &ZEROS[..(offset - self.position).min(ZEROS.len() as u64) as usize])?;
        }
        self.progress.check_cancelled()?;
        self.stream.write_all(bytes).map_err(Error::host)?;
        self.position += bytes.len() as u64;
        self.progress.add_bytes(bytes.len() as u64);
        Ok(())
    }
}

impl Consumer for Sink<'_> {
    /// Bytes from the tree itself, and their offset.
    type Step = (u64, Box<[u8]>);

    fn run(&mut self, run: &Run, bytes: Result<&[u8]>) -> Result<()> {
        self.write(run.offset, bytes?)
    }

    fn step(&mut self, (offset, bytes): Self::Step) -> Result<()> {
        self.write(offset, &bytes)
    }
}

pub(crate) fn export_stream(
    fs: &Fs,
    threads: usize,
    ino: Ino,
    inode: &Inode,
    stream: &mut dyn Write,
    progress: &Progress,
) -> Result<()> {
    progress.expect_bytes(inode.size);
    let mut batches = Batches::new(fs, threads, Sink { stream, position: 0, progress });
    for record in fs.records(ino, inode) {
        let record = record?;
        match record.value {
            Value::Bytes(bytes) => batches.add_step((record.offset, bytes))?,
            Value::Record(pointer) => {
                batches.add_record(None, record.offset, *pointer, inode.record_bytes)?
            }
        }
    }
    batches.add_step((inode.size, Box::default()))?;
    batches.drain()?;
    progress.add_file();
    batches.consumer.stream.flush().map_err(Error::host)
}
