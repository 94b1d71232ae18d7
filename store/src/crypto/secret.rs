//! What a user supplies to unlock a dataset, and how each format reads it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use unicode_normalization::UnicodeNormalization;
use zeroize::Zeroizing;

use super::locked::LockedBytes;
use super::random;
use crate::format::Mode;
use crate::format::slot::KeyFormat;
use crate::{Error, Result};

const MAX_RAW_BYTES: usize = 8 << 20;
const MIN_RAW_BYTES: usize = 32;
const MIN_PASSPHRASE_BYTES: usize = 8;
/// The 112 bits below which a FIPS module does not approve PBKDF2.
const MIN_FIPS_PASSPHRASE_BYTES: usize = 14;
const MAX_PASSPHRASE_BYTES: usize = 512;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
/// Crockford's base 32, which has no two characters that look alike.
const RECOVERY_ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
/// 200 bits.
const RECOVERY_CHARACTERS: usize = 40;
const RECOVERY_GROUP: usize = 5;

type Bytes = Arc<LockedBytes>;

fn locked(bytes: &[u8]) -> Bytes {
    Arc::new(LockedBytes::copy_of(bytes))
}

fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::InvalidSecret { reason: reason.into() })
}

/// The bytes of a passphrase, a hex key or a key file, as supplied.
///
/// It wipes itself when dropped and never prints. What the bytes mean is up to
/// the [`KeyFormat`] of the slot that they are tried against.
#[derive(Clone)]
pub struct Secret(Bytes);

impl Secret {
    /// Takes ownership of a secret.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(locked(&Zeroizing::new(bytes.into())))
    }

    /// A new recovery key, and its text: eight groups of five characters.
    pub fn recovery_key() -> (Self, Zeroizing<String>) {
        let mut text = Zeroizing::new(String::with_capacity(2 * RECOVERY_CHARACTERS));
        for (at, byte) in Zeroizing::new(random::<RECOVERY_CHARACTERS>()).iter().enumerate() {
            text.extend((at > 0 && at % RECOVERY_GROUP == 0).then_some('-'));
            text.push(RECOVERY_ALPHABET[usize::from(byte % 32)].into());
        }
        (Self(locked(text.as_bytes())), text)
    }

    /// Reads a key file, which may be a pipe.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let secret = File::open(path).and_then(Self::from_reader);
        secret.map_err(|source| Error::KeyFile { path: path.into(), source })
    }

    /// Reads to the end, or to just past the longest secret that any format takes.
    pub fn from_reader(mut reader: impl Read) -> io::Result<Self> {
        let mut bytes = Zeroizing::new(Vec::new());
        loop {
            // A vector that grew by itself would leave unwiped copies behind.
            let room = (bytes.len() * 2).clamp(1024, MAX_RAW_BYTES + 1);
            let mut larger = Zeroizing::new(Vec::with_capacity(room + 1));
            larger.extend_from_slice(&bytes);
            let wanted = room - bytes.len();
            let got = reader.by_ref().take(wanted as u64).read_to_end(&mut larger)?;
            bytes = larger;
            if got < wanted || bytes.len() > MAX_RAW_BYTES {
                return Ok(Self(locked(&bytes)));
            }
        }
    }

    /// Checks that this is a valid secret in `format`.
    pub fn check(&self, format: KeyFormat) -> Result<()> {
        self.check_in(format, Mode::Standard)
    }

    pub(crate) fn check_in(&self, format: KeyFormat, mode: Mode) -> Result<()> {
        self.material(format, mode).map(drop)
    }

    /// The input to key derivation.
    pub(super) fn material(&self, format: KeyFormat, mode: Mode) -> Result<Bytes> {
        match format {
            KeyFormat::Passphrase => self.passphrase(mode),
            KeyFormat::Hex => self.hex(),
            KeyFormat::Recovery => self.recovery(),
            KeyFormat::Raw => match self.0.len() {
                MIN_RAW_BYTES..=MAX_RAW_BYTES => Ok(self.0.clone()),
                short @ ..MIN_RAW_BYTES => invalid(format!(
                    "raw key is too short: {short} bytes, and the minimum is {MIN_RAW_BYTES}"
                )),
                _ => invalid("raw key is too long: the limit is 8 MiB"),
            },
        }
    }

    /// The first line, without byte order mark or line ending.
    fn line(&self, what: &str) -> Result<&str> {
        let not_text = |kind| {
            invalid(format!("{what} is {kind}; save it as UTF-8 text, or use keyformat=raw for a key file"))
        };
        let bytes = self.0.strip_prefix(UTF8_BOM).unwrap_or(&self.0);
        let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let alternates = |first| bytes.len() >= 4 && bytes[first] == 0 && bytes[first + 2] == 0;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || alternates(0) || alternates(1)
        {
            return not_text("UTF-16 or binary");
        }
        // A random file can begin with a line of text by chance, and would then
        // make a far weaker secret than its owner believes.
        let is_binary =
            bytes.contains(&0) || (bytes.len() <= MAX_RAW_BYTES && str::from_utf8(bytes).is_err());
        match str::from_utf8(line) {
            Ok(line) if !is_binary => Ok(line),
            _ => not_text("binary, not text"),
        }
    }

    fn passphrase(&self, mode: Mode) -> Result<Bytes> {
        let line = self.line("passphrase")?;
        let mut normal = Zeroizing::new(String::with_capacity(4 * (MAX_PASSPHRASE_BYTES + 1)));
        normal.extend(line.nfc().take(MAX_PASSPHRASE_BYTES + 1));
        match normal.len() {
            ..MIN_FIPS_PASSPHRASE_BYTES if mode == Mode::Fips => invalid(format!(
                "passphrase is too short: with fips=on the minimum is {MIN_FIPS_PASSPHRASE_BYTES} bytes"
            )),
            MIN_PASSPHRASE_BYTES..=MAX_PASSPHRASE_BYTES => Ok(locked(normal.as_bytes())),
            ..MIN_PASSPHRASE_BYTES => {
                invalid(format!("passphrase is too short: the minimum is {MIN_PASSPHRASE_BYTES} bytes"))
            }
            _ => invalid(format!("passphrase is too long: the limit is {MAX_PASSPHRASE_BYTES} bytes")),
        }
    }

    fn hex(&self) -> Result<Bytes> {
        let line = self.line("hex key")?.trim_ascii();
        if !line.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return invalid("hex key has a character that is not a hexadecimal digit");
        }
        if line.len() != 64 {
            return invalid(format!("hex key has {} digits, and needs 64", line.len()));
        }
        let byte = |at: usize| u8::from_str_radix(&line[2 * at..][..2], 16).expect("digits were checked");
        Ok(locked(&*Zeroizing::new(std::array::from_fn::<u8, 32, _>(byte))))
    }

    /// The characters in upper case, whatever separates them and however 0 and 1 were read.
    fn recovery(&self) -> Result<Bytes> {
        let typed = self.line("recovery key")?.bytes().filter(|byte| !b"- \t".contains(byte));
        let mut key = Zeroizing::new(Vec::with_capacity(RECOVERY_CHARACTERS + 1));
        key.extend(typed.take(RECOVERY_CHARACTERS + 1).map(|byte| match byte.to_ascii_uppercase() {
            b'O' => b'0',
            b'I' | b'L' => b'1',
            other => other,
        }));
        if key.len() != RECOVERY_CHARACTERS || !key.iter().all(|byte| RECOVERY_ALPHABET.contains(byte)) {
            return invalid("a recovery key is eight groups of five letters and digits");
        }
        Ok(locked(&key))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
