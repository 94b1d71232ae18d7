//! The primitive encodings that every structure is built from.
//!
//! Integers wider than a byte are LEB128; byte strings, text and lists carry
//! their length first; an option is a 0 or 1 byte and then its value.

/// Bytes that do not follow the format. The text names the offending field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub &'static str);

/// The result of decoding.
pub(crate) type Decoded<T> = Result<T, Malformed>;

/// Fails with [`Malformed`] unless `holds`.
pub(crate) fn ensure(holds: bool, field: &'static str) -> Decoded<()> {
    if holds { Ok(()) } else { Err(Malformed(field)) }
}

/// Splits `count` bytes off the front of `input`.
pub(crate) fn take_bytes<'a>(input: &mut &'a [u8], count: usize) -> Decoded<&'a [u8]> {
    input.split_off(..count).ok_or(Malformed("length"))
}

/// Splits a length-prefixed byte string off the front of `input`.
pub(crate) fn take_string<'a>(input: &mut &'a [u8]) -> Decoded<&'a [u8]> {
    let length = u32::take(input)?;
    take_bytes(input, length as usize)
}

/// Appends a length-prefixed byte string.
pub(crate) fn put_string(bytes: &[u8], out: &mut Vec<u8>) {
    (bytes.len() as u64).put(out);
    out.extend_from_slice(bytes);
}

/// A value with one encoding.
pub(crate) trait Wire: Sized {
    /// Appends the encoding.
    fn put(&self, out: &mut Vec<u8>);

    /// Decodes from the front of `input`, and advances it.
    fn take(input: &mut &[u8]) -> Decoded<Self>;

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(64);
        self.put(&mut out);
        out
    }

    /// Decodes a value that fills `bytes` exactly.
    fn decode(mut bytes: &[u8]) -> Decoded<Self> {
        let value = Self::take(&mut bytes)?;
        ensure(bytes.is_empty(), "trailing bytes")?;
        Ok(value)
    }
}

impl Wire for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = *input.split_off_first().ok_or(Malformed("length"))?;
            ensure(shift < 63 || byte <= 1, "integer")?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                // One encoding per value, so re-encoding authenticated bytes is exact.
                ensure(byte != 0 || shift == 0, "integer")?;
                break;
            }
        }
        Ok(value)
    }
}

impl Wire for u32 {
    fn put(&self, out: &mut Vec<u8>) {
        u64::from(*self).put(out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        u64::take(input)?.try_into().map_err(|_| Malformed("integer"))
    }
}

/// Zigzag: 0, -1, 1, -2 become 0, 1, 2, 3.
impl Wire for i64 {
    fn put(&self, out: &mut Vec<u8>) {
        (((self << 1) ^ (self >> 63)) as u64).put(out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let zigzag = u64::take(input)?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }
}

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let [byte] = Wire::take(input)?;
        ensure(byte <= 1, "flag")?;
        Ok(byte == 1)
    }
}

impl Wire for () {
    fn put(&self, _: &mut Vec<u8>) {}

    fn take(_: &mut &[u8]) -> Decoded<Self> {
        Ok(())
    }
}

impl<const N: usize> Wire for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let (bytes, rest) = input.split_first_chunk().ok_or(Malformed("length"))?;
        *input = rest;
        Ok(*bytes)
    }
}

impl Wire for Box<[u8]> {
    fn put(&self, out: &mut Vec<u8>) {
        put_string(self, out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        take_string(input).map(Into::into)
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_string(self.as_bytes(), out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let text = str::from_utf8(take_string(input)?);
        text.map(Into::into).map_err(|_| Malformed("text"))
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let count = u64::take(input)?;
        ensure(count <= input.len() as u64, "count")?;
        (0..count).map(|_| T::take(input)).collect()
    }
}

/// Decodes an optional field that a feature has added to the end of a structure.
pub(crate) fn take_added<T: Wire>(input: &mut &[u8]) -> Decoded<Option<T>> {
    if input.is_empty() {
        return Ok(None);
    }
    let value: Option<T> = Wire::take(input)?;
    ensure(value.is_some() || !input.is_empty(), "trailing bytes").map(|()| value)
}

/// Declares a struct whose encoding is its fields in order. An optional
/// `valid` function rejects decoded values that break its invariants.
///
/// The fields under `added` belong to features. Those at the end that are `None` are left out, so a value
/// that uses no feature is encoded as it always was. Nothing may follow such a struct in its input.
macro_rules! wire_struct {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident { $($(#[$doc:meta])* $field_vis:vis $field:ident: $type:ty,)* }
        $(added { $($(#[$added_doc:meta])* pub $added:ident: Option<$added_type:ty>,)* })?
        $(valid = $valid:expr;)?
    ) => {
        $(#[$meta])*
        $vis struct $name {
            $($(#[$doc])* $field_vis $field: $type,)*
            $($($(#[$added_doc])* pub $added: Option<$added_type>,)*)?
        }

        impl $crate::format::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::format::Wire::put(&self.$field, out);)*
                $(
                    let mut end = out.len();
                    $(
                        $crate::format::Wire::put(&self.$added, out);
                        end = if self.$added.is_some() { out.len() } else { end };
                    )*
                    out.truncate(end);
                )?
            }

            fn take(input: &mut &[u8]) -> $crate::format::wire::Decoded<Self> {
                let value = Self {
                    $($field: $crate::format::Wire::take(input)?,)*
                    $($($added: $crate::format::wire::take_added(input)?,)*)?
                };
                $(
                    let valid: fn(&Self) -> bool = $valid;
                    $crate::format::wire::ensure(valid(&value), stringify!($name))?;
                )?
                Ok(value)
            }
        }
    };
}

/// Declares an enum whose encoding is a tag byte and then the variant's fields.
macro_rules! wire_enum {
    (
        $(#[$meta:meta])*
        $vis:vis enum $name:ident {
            $($(#[$doc:meta])* $tag:literal => $variant:ident $({ $($field:ident: $type:ty),* $(,)? })?,)*
        }
    ) => {
        $(#[$meta])*
        $vis enum $name { $($(#[$doc])* $variant $({ $($field: $type),* })?,)* }

        impl $crate::format::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.push($tag);
                        $($($crate::format::Wire::put($field, out);)*)?
                    })*
                }
            }

            fn take(input: &mut &[u8]) -> $crate::format::wire::Decoded<Self> {
                match <[u8; 1] as $crate::format::Wire>::take(input)? {
                    $([$tag] => Ok(Self::$variant $({ $($field: $crate::format::Wire::take(input)?),* })?),)*
                    _ => Err($crate::format::Malformed(stringify!($name))),
                }
            }
        }
    };
}

pub(crate) use {wire_enum, wire_struct};
