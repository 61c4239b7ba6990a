//! The text of hardware addresses and GUIDs.

use std::fmt;

/// Reads exactly `count` groups of `width` hex digits as one number.
pub fn parse_hex_groups(text: &str, separator: char, count: usize, width: usize) -> Option<u64> {
    let groups: Vec<&str> = text.trim().split(separator).collect();
    let is_hex =
        |group: &str| group.len() == width && group.bytes().all(|digit| digit.is_ascii_hexdigit());
    if groups.len() != count || !groups.iter().copied().all(is_hex) {
        return None;
    }
    u64::from_str_radix(&groups.concat(), 16).ok()
}

/// Writes bytes as `02:40:00`.
pub fn write_hex_pairs(formatter: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    let pairs: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    formatter.write_str(&pairs.join(":"))
}
