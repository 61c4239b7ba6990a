//! Range arithmetic and Lease names, against naive versions.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::BTreeSet;
use std::net::IpAddr;

use addresses::config::{CompatMode, IpamSection};
use addresses::lease::AddressKey;
use addresses::plan::ObservedNode;
use addresses::set::{AddressSet, Span, above};
use model::Config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

/// Windows of 256 addresses where arithmetic overflows if it can.
const WINDOWS: [&str; 6] = [
    "0.0.0.0",
    "10.1.2.0",
    "255.255.255.0",
    "::",
    "fd00::ffff:ffff:ffff:ff00",
    "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ff00",
];

fn at(window: usize, offset: u8) -> IpAddr {
    above(WINDOWS[window].parse().unwrap(), offset.into()).unwrap()
}

fn members(set: &AddressSet) -> Vec<IpAddr> {
    (0..set.size())
        .map(|index| set.pick(index).unwrap())
        .collect()
}

fn holes() -> impl Strategy<Value = Vec<(u8, u8)>> {
    vec(
        (any::<u8>(), 0..40_u8).prop_map(|(first, more)| (first, first.saturating_add(more))),
        0..12,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_set_is_what_a_naive_one_is(window in 0..6_usize, ends: (u8, u8), rounds in vec(holes(), 1..4)) {
        let (low, high) = (ends.0.min(ends.1), ends.0.max(ends.1));
        let span = |window, (first, last)| Span::new(at(window, first), at(window, last)).unwrap();
        let mut set = AddressSet::from(span(window, (low, high)));
        let mut naive: BTreeSet<u8> = (low..=high).collect();
        for holes in rounds {
            let elsewhere = span((window + 3) % 6, (0, 255));
            set = set.without(holes.iter().map(|&hole| span(window, hole)).chain([elsewhere]));
            naive.retain(|offset| !holes.iter().any(|(first, last)| (first..=last).contains(&offset)));
        }
        let expected: Vec<IpAddr> = naive.iter().map(|&offset| at(window, offset)).collect();
        prop_assert_eq!(members(&set), expected.clone());
        prop_assert_eq!(set.pick(set.size()), expected.first().copied());
        prop_assert_eq!(set.extent().map(Span::last), expected.last().copied());
        for offset in 0..=255 {
            prop_assert_eq!(set.contains(at(window, offset)), naive.contains(&offset));
        }
    }

    #[test]
    fn spans_in_any_order_make_the_set_of_their_addresses(window in 0..6_usize, spans in holes(), bounds in holes()) {
        let span = |window, (first, last)| Span::new(at(window, first), at(window, last)).unwrap();
        let elsewhere = span((window + 3) % 6, (0, 255));
        let set: AddressSet = spans.iter().map(|&ends| span(window, ends)).chain([elsewhere]).collect();
        let has = |offset: &u8| spans.iter().any(|(first, last)| (first..=last).contains(&offset));
        prop_assert_eq!(set.size(), 256 + (0..=255).filter(has).count() as u128);
        for (first, last) in bounds {
            let bounds = span(window, (first, last));
            let found = set.reaching_into(bounds).iter().flat_map(|span| span.overlap(bounds).unwrap().addresses());
            prop_assert!(found.eq((first..=last).filter(has).map(|offset| at(window, offset))));
        }
    }

    #[test]
    fn a_config_leaves_pods_what_a_naive_reading_does(
        window in 0..6_usize,
        host_bits in 0..=8_u8,
        inside: u8,
        ends: (u8, u8),
        gateway: u8,
        blocks in vec((any::<u8>(), 0..6_u8), 0..5),
    ) {
        let bits = if at(window, 0).is_ipv4() { 32 } else { 128 };
        let block = |offset: u8, host_bits: u8| u16::from(offset) >> host_bits;
        let cidr = |offset, host_bits: u8| format!("{}/{}", at(window, offset), bits - host_bits);
        let subnet = Vec::from_iter((0..=255).filter(|&each| block(each, host_bits) == block(inside, host_bits)));
        let [one, other] = [ends.0, ends.1].map(|end| subnet[usize::from(end) % subnet.len()]);
        let hosts = if subnet.len() > 2 { &subnet[1..subnet.len() - 1] } else { &subnet };
        let (start, end) = (one.min(other).max(hosts[0]), one.max(other).min(hosts[hosts.len() - 1]));
        let is_excluded = |offset| blocks.iter().any(|&(hole, size)| block(hole, size) == block(offset, size));
        let naive = (start..=end).filter(|&offset| offset != gateway && !is_excluded(offset));

        let flat_file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&flat_file, "{}").unwrap();
        let config = json!({"ipam": {
            "configuration_path": flat_file.path(),
            "range": cidr(inside, host_bits), "gateway": at(window, gateway),
            "range_start": at(window, one.min(other)), "range_end": at(window, one.max(other)),
            "exclude": Vec::from_iter(blocks.iter().map(|&(hole, size)| cidr(hole, size))),
        }});
        let config = Config::parse(config.to_string().as_bytes(), "the test").unwrap();
        let addressing = IpamSection::read(&config, CompatMode::Railyard).unwrap().addressing().ok();
        let usable = addressing.map(|addressing| members(&addressing.pools(&ObservedNode::default()).unwrap()[0].usable));
        prop_assert_eq!(usable, (start <= end).then(|| naive.map(|offset| at(window, offset)).collect()));
    }

    #[test]
    fn names_are_valid_and_differ_when_keys_do(address_keys in vec(("[a1.A_/-]{0,3}|a{60,70}", 0..6_usize, 0..3_u8), 50)) {
        let address_keys = BTreeSet::from_iter(address_keys.iter().map(|(space, window, n)| AddressKey::new(space, at(*window, *n))));
        let names: BTreeSet<String> = address_keys.iter().map(AddressKey::name).collect();
        prop_assert_eq!(names.len(), address_keys.len());
        for part in names.iter().flat_map(|name| name.split('.')) {
            prop_assert!(part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')), "{}", part);
            prop_assert!((1..=63).contains(&part.len()) && part.trim_matches('-') == part, "{}", part);
        }
    }
}

#[test]
fn the_widest_ranges_are_counted_and_drawn_from_to_their_ends() {
    for (subnet, size, last) in [
        ("0.0.0.0/0", (1 << 32) - 2, "255.255.255.254"),
        ("fd00::/64", (1 << 64) - 2, "fd00::ffff:ffff:ffff:fffe"),
        (
            "::/0",
            u128::MAX - 1,
            "ffff:ffff:ffff:ffff:ffff:ffff:ffff:fffe",
        ),
    ] {
        let set = AddressSet::from(Span::hosts_of(subnet.parse().unwrap()));
        assert_eq!((set.size(), set.pick(size - 1)), (size, last.parse().ok()));
    }
}
