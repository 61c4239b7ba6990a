//! The RDMA core's netlink replies, compared with a plain second reading of the same bytes.

use netlink::{RdmaDevice, RdmaPort, Replies};

const SEQUENCE: u32 = 1;
const HEADER: usize = 16;
/// An attribute's type, without the flags for nesting and byte order.
const TYPE_BITS: u16 = 0x3fff;

/// The input is one datagram.
pub fn check(input: &[u8]) -> bool {
    let mut replies = Replies::default();
    let is_whole = replies.read(input, SEQUENCE).is_ok();
    assert!(
        replies
            .payloads
            .iter()
            .map(|payload| HEADER + payload.len())
            .sum::<usize>()
            <= input.len()
    );
    let understood = replies
        .payloads
        .iter()
        .filter(|payload| is_device(payload) | is_port(payload))
        .count();
    is_whole && understood > 0
}

fn is_device(payload: &[u8]) -> bool {
    let Ok(device) = RdmaDevice::decode(payload) else {
        return false;
    };
    let text = |key| {
        value(payload, key).map(|bytes| {
            String::from_utf8_lossy(bytes)
                .trim_end_matches('\0')
                .to_owned()
        })
    };
    assert_eq!(value(payload, 1), Some(&device.index.to_ne_bytes()[..]));
    assert_eq!(value(payload, 6), Some(&device.node_guid.to_ne_bytes()[..]));
    assert_eq!((text(2), text(67)), (Some(device.name), device.protocol));
    true
}

fn is_port(payload: &[u8]) -> bool {
    let Ok(port) = RdmaPort::decode(payload) else {
        return false;
    };
    assert_eq!(value(payload, 3), Some(&port.number.to_ne_bytes()[..]));
    assert_eq!(value(payload, 12) == Some(&[4]), port.is_active);
    assert_eq!(
        value(payload, 50)
            .and_then(|bytes| bytes.try_into().ok())
            .map(u32::from_ne_bytes),
        port.link
    );
    true
}

/// The first attribute with this `RDMA_NLDEV_ATTR_*`.
fn value(mut payload: &[u8], key: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = payload.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = payload.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & TYPE_BITS == key {
            return Some(value);
        }
        payload = payload.get(length.next_multiple_of(4)..)?;
    }
}
