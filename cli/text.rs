//! Names and dates as they are shown.

use std::borrow::Cow;
use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// How ZFS shows `creation`.
pub const PROPERTY_DATE: &str = "%a %b %e %k:%M %Y";

/// Spells out control characters, so that a name can neither drive a terminal nor forge a row.
pub fn escape(text: &str) -> Cow<'_, str> {
    if text.contains(char::is_control) { escape_bytes(text.as_bytes()).into() } else { text.into() }
}

/// As [`escape`], and shows bytes that are not UTF-8 in hexadecimal.
pub fn escape_bytes(bytes: &[u8]) -> String {
    fn push_hex(text: &mut String, bytes: &[u8]) {
        bytes.iter().for_each(|byte| write!(text, "\\x{byte:02x}").expect("a string takes any write"));
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\n' | '\r' | '\t' => text.extend(character.escape_default()),
                _ if character.is_control() => {
                    push_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes())
                }
                _ => text.push(character),
            }
        }
        push_hex(&mut text, chunk.invalid());
    }
    text
}

/// Seconds since the epoch in local time, or as they are if no calendar reaches that far.
pub fn local_time(seconds: i64, format: &str) -> String {
    match Timestamp::from_second(seconds) {
        Ok(time) => time.to_zoned(TimeZone::system()).strftime(format).to_string(),
        Err(_) => seconds.to_string(),
    }
}

/// Writes a line to stderr in one piece. If that fails there is nowhere left to say so.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("{message}\n").as_bytes());
}

/// Says something that does not change the exit status.
pub fn warn(message: impl Display) {
    say(format_args!("warning: {}", escape(&message.to_string())));
}
