//! What a switch says of itself in an LLDP frame (IEEE 802.1AB). Anyone on the link can send such a frame.

use std::time::Duration;

use super::Header;
use crate::Mac;

pub const ETHER_TYPE: u16 = 0x88cc;
/// No bridge forwards a frame to this address, so such a frame comes from the cable's other end.
pub const NEAREST_BRIDGE: Mac = Mac([0x01, 0x80, 0xc2, 0, 0, 0x0e]);

const END: u8 = 0;
const CHASSIS_ID: u8 = 1;
const PORT_ID: u8 = 2;
const TIME_TO_LIVE: u8 = 3;
const PORT_DESCRIPTION: u8 = 4;
const SYSTEM_NAME: u8 = 5;
const CAPABILITIES: u8 = 7;

/// The subtypes of a port ID that are text: an alias, a component, an interface's name, and a local name.
const TEXT_PORT_IDS: [u8; 4] = [1, 2, 5, 7];
const BRIDGE_OR_ROUTER: u16 = 0x04 | 0x10;
const STATION: u16 = 0x80;
/// The standard's limit for a name.
const MAX_TEXT: usize = 255;

/// One frame. Its texts hold only printable characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LldpFrame {
    /// The frame's source.
    pub source: Mac,
    /// The sender's name, which a frame need not have.
    pub system_name: Option<String>,
    /// The sender's port: its ID, or its description if the ID is only an address.
    pub port: String,
    /// How long the rest holds.
    pub time_to_live: Duration,
    /// Whether the sender says that it is a host, and forwards nothing.
    pub is_station: bool,
}

impl LldpFrame {
    /// None unless the frame is whole, and is for the nearest bridge.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (header, payload) = Header::split(frame)?;
        if header.ether_type != ETHER_TYPE || header.destination != NEAREST_BRIDGE {
            return None;
        }
        let fields = fields(payload)?;
        let [
            (CHASSIS_ID, [_, _, ..]),
            (PORT_ID, [subtype, port_id @ ..]),
            (TIME_TO_LIVE, &[high, low, ..]),
            ref optional @ ..,
        ] = fields[..]
        else {
            return None;
        };
        let field = |wanted| Some(optional.iter().find(|(kind, _)| *kind == wanted)?.1);
        let port = if TEXT_PORT_IDS.contains(subtype) {
            text(port_id)
        } else {
            let address = || Some(Mac(port_id.try_into().ok()?).to_string());
            field(PORT_DESCRIPTION).and_then(text).or_else(address)
        };
        let enabled = match field(CAPABILITIES) {
            Some(&[_, _, high, low]) => u16::from_be_bytes([high, low]),
            _ => 0,
        };
        Some(Self {
            source: header.source,
            system_name: field(SYSTEM_NAME).and_then(text),
            port: port.unwrap_or("unknown".into()),
            time_to_live: Duration::from_secs(u16::from_be_bytes([high, low]).into()),
            is_station: enabled & STATION != 0 && enabled & BRIDGE_OR_ROUTER == 0,
        })
    }
}

/// Each field's type and value. Seven bits give the type, and nine the length.
fn fields(mut rest: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let mut fields = Vec::new();
    while let &[high, low, ref after @ ..] = rest
        && high >> 1 != END
    {
        let (value, next) = after.split_at_checked(u16::from_be_bytes([high & 1, low]).into())?;
        fields.push((high >> 1, value));
        rest = next;
    }
    Some(fields)
}

/// None if nothing is left. A character that could steer a terminal, or that shows as nothing, becomes U+FFFD.
fn text(bytes: &[u8]) -> Option<String> {
    let printable = |letter: char| {
        let is_plain = letter.is_ascii_graphic() || letter == ' ' || letter.is_alphanumeric();
        if is_plain {
            letter
        } else {
            char::REPLACEMENT_CHARACTER
        }
    };
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT)]);
    let trimmed = text.trim_matches(|letter: char| letter == '\0' || letter.is_whitespace());
    (!trimmed.is_empty()).then(|| trimmed.chars().map(printable).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(fields: &[(u8, &[u8])]) -> Vec<u8> {
        let mut frame = [&NEAREST_BRIDGE.0[..], &[2, 0, 0, 0, 0, 1, 0x88, 0xcc]].concat();
        for (kind, value) in fields {
            frame.extend(
                (u16::from(*kind) << 9 | u16::try_from(value.len()).unwrap()).to_be_bytes(),
            );
            frame.extend(*value);
        }
        frame
    }

    fn with(port_id: &[u8], optional: &[(u8, &[u8])]) -> Vec<u8> {
        let mandatory: [(u8, &[u8]); 3] = [(1, b"\x07c"), (2, port_id), (3, &[0, 120])];
        frame(&[&mandatory, optional].concat())
    }

    #[test]
    fn a_port_is_named_by_its_id_unless_that_is_an_address() {
        let port = |id: &[u8], optional| LldpFrame::parse(&with(id, optional)).unwrap().port;
        let described: &[(u8, &[u8])] = &[(4, b"to gpu-17")];
        assert_eq!(port(b"\x05Ethernet1/9", described), "Ethernet1/9");
        assert_eq!(port(b"\x03\x02\0\0\0\0\x09", described), "to gpu-17");
        assert_eq!(port(b"\x03\x02\0\0\0\0\x09", &[]), "02:00:00:00:00:09");
    }

    #[test]
    fn a_name_loses_its_padding_and_keeps_nothing_that_steers_a_terminal() {
        let name = |bytes: &[u8]| {
            LldpFrame::parse(&with(b"\x059", &[(5, bytes)]))
                .unwrap()
                .system_name
        };
        assert_eq!(name(b"leaf-a\r\n\0").unwrap(), "leaf-a");
        assert_eq!(name("Zürich \"1\"".as_bytes()).unwrap(), "Zürich \"1\"");
        assert_eq!(
            name("a\x1b[2J\n\u{202e}b".as_bytes()).unwrap(),
            "a\u{fffd}[2J\u{fffd}\u{fffd}b"
        );
        assert_eq!(name(&[b'a'; 511]).unwrap().len(), 255);
        assert_eq!(name(b" \0"), None);
    }

    #[test]
    fn only_a_sender_that_forwards_nothing_is_a_station() {
        for (enabled, expected) in [(0x80, true), (0x90, false), (0x04, false), (0, false)] {
            let frame = with(b"\x059", &[(7, &[0, 0x9c, 0, enabled])]);
            assert_eq!(LldpFrame::parse(&frame).unwrap().is_station, expected);
        }
    }

    #[test]
    fn a_frame_that_is_cut_short_out_of_order_or_for_another_address_is_refused() {
        let whole = with(b"\x059", &[(5, b"leaf-ab")]);
        assert_eq!(LldpFrame::parse(&whole[..whole.len() - 1]), None);
        assert_eq!(
            LldpFrame::parse(&frame(&[(2, b"\x059"), (1, b"\x07c"), (3, &[0, 9])])),
            None
        );
        let mut forwarded = whole.clone();
        forwarded[5] = 0;
        assert_eq!(LldpFrame::parse(&forwarded), None);
        let padded = [whole, vec![0, 0, 0xff, 0xff]].concat();
        assert_eq!(
            LldpFrame::parse(&padded).unwrap().time_to_live.as_secs(),
            120
        );
    }
}
