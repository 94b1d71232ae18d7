//! Asking for a secret at the terminal, without echo.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use zeroize::Zeroizing;

use crate::failure::{Exit, Failure, Result};
use crate::signals;

/// Far past the longest secret, so that a line cut off here is refused as too long.
const MAX_LINE_BYTES: usize = 8 << 10;

pub type Line = Zeroizing<Vec<u8>>;

/// Reads a line with its ending, and not a byte more. `None` is the end of the input.
pub fn read_line(input: &mut impl Read) -> io::Result<Option<Line>> {
    let mut line = Zeroizing::new(Vec::with_capacity(MAX_LINE_BYTES));
    let mut byte = Zeroizing::new([0]);
    while line.len() < MAX_LINE_BYTES && line.last() != Some(&b'\n') {
        match input.read_exact(&mut *byte) {
            Ok(()) => line.push(byte[0]),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error),
        }
    }
    Ok(Some(line).filter(|line| !line.is_empty()))
}

pub struct Terminal {
    input: File,
    output: File,
}

impl Terminal {
    /// The terminal on standard input, else the controlling one.
    pub fn open() -> Option<Self> {
        let controlling = File::options().read(true).write(true).open("/dev/tty").ok();
        let duplicate = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().ok().map(File::from);
        let input = if io::stdin().is_terminal() {
            duplicate(&io::stdin())
        } else {
            duplicate(controlling.as_ref()?)
        };
        Some(Self { input: input?, output: controlling.or_else(|| duplicate(&io::stderr()))? })
    }

    pub fn tell(&self, message: &str) -> io::Result<()> {
        (&self.output).write_all(message.as_bytes())
    }

    /// Reads a line that is not shown as it is typed.
    pub fn ask(&self, question: &str) -> Result<Line> {
        // Both ends of a pipeline may have a question, and must take turns. A lock on
        // `/dev/tty` would span every terminal, so it goes on the device behind stderr.
        let lock = |operation| io::stderr().is_terminal() && fcntl_lock(io::stderr(), operation).is_ok();
        lock(FlockOperation::LockExclusive);
        let line = self.read_unseen(question);
        lock(FlockOperation::Unlock);
        line?.ok_or_else(|| Failure::new(Exit::Key, "no key was entered"))
    }

    fn read_unseen(&self, question: &str) -> io::Result<Option<Line>> {
        let usual = tcgetattr(&self.input)?;
        let mut unseen = usual.clone();
        unseen.local_modes.remove(LocalModes::ECHO | LocalModes::ECHONL);
        let (input, mut output) = (self.input.try_clone()?, self.output.try_clone()?);
        let _restore = signals::finally(move || {
            let _ = tcsetattr(&input, OptionalActions::Now, &usual);
            let _ = output.write_all(b"\n");
        })?;
        tcsetattr(&self.input, OptionalActions::Now, &unseen)?;
        self.tell(question)?;
        read_line(&mut &self.input)
    }
}
