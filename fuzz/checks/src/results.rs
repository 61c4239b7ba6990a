//! An IPAM's result, and `prevResult`.

use model::{Config, NetworkResult, Version};

use crate::accepted;

fn read(bytes: &[u8]) -> Option<NetworkResult> {
    accepted(Config::parse(bytes, "the result").and_then(|result| result.decode()))
}

/// The input is a result of any version.
pub fn check(input: &[u8]) -> bool {
    let Some(result) = read(input) else {
        return false;
    };
    for version in Version::ALL {
        let printed = result.to_json(version);
        let again = read(printed.to_string().as_bytes()).unwrap();
        assert_eq!(again.to_json(version), printed);
        assert_eq!(again.dns, result.dns);
        if version >= Version::V1_0_0 {
            assert_eq!(again, result);
        } else if version >= Version::V0_3_0 {
            assert_eq!((&again.ips, &again.routes), (&result.ips, &result.routes));
        } else {
            let first = |is_ipv4| {
                result
                    .ips
                    .iter()
                    .map(|ip| ip.address)
                    .find(|address| address.is_ipv4() == is_ipv4)
            };
            assert!(
                again
                    .ips
                    .iter()
                    .map(|ip| ip.address)
                    .eq([true, false].into_iter().filter_map(first))
            );
        }
    }
    let is_elsewhere = |index: i32| {
        usize::try_from(index)
            .ok()
            .and_then(|index| result.interfaces.get(index))
            .is_some_and(|link| link.name != "net1")
    };
    let own = result
        .ips
        .iter()
        .filter(|ip| !ip.interface.is_some_and(is_elsewhere));
    assert!(own.eq(result.ips_of(&"net1".parse().unwrap())));
    true
}
