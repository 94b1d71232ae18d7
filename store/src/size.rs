//! Sizes as people write and read them.

const SUFFIXES: &str = "BKMGTPE";

/// Parses a size such as `4096`, `1.5G`, `1.5GB` or `1.5gib`, in powers of 1024.
///
/// ```
/// assert_eq!(cenote_store::parse_size("1.5K"), Some(1536));
/// assert_eq!(cenote_store::parse_size("lots"), None);
/// ```
pub fn parse_size(text: &str) -> Option<u64> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(digits);
    let power = match suffix.to_ascii_uppercase().as_bytes() {
        [] | [b'B'] => 0,
        [unit] | [unit, b'B'] | [unit, b'I', b'B'] => SUFFIXES[1..].find(char::from(*unit))? + 1,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled: u128 = [whole, fraction].concat().parse().ok()?;
    let bytes = scaled.checked_mul(1 << (10 * power))? / 10u128.checked_pow(fraction.len() as u32)?;
    bytes.try_into().ok()
}

/// Formats a size in at most five characters, as ZFS does.
///
/// ```
/// let shown = [1023, 1024, 1536, 10_250, 98_304].map(cenote_store::format_size);
/// assert_eq!(shown, ["1023B", "1K", "1.50K", "10.0K", "96K"]);
/// ```
pub fn format_size(bytes: u64) -> String {
    let power = bytes.max(1).ilog2() as usize / 10;
    let (unit, suffix) = (1u64 << (10 * power), &SUFFIXES[power..=power]);
    if bytes.is_multiple_of(unit) {
        return format!("{}{suffix}", bytes / unit);
    }
    let with = |decimals: usize| format!("{:.decimals$}{suffix}", bytes as f64 / unit as f64);
    [2, 1].map(with).into_iter().find(|text| text.len() <= 5).unwrap_or_else(|| with(0))
}
