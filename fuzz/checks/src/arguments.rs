//! `CNI_ARGS`, and what the plugins read from it.

use cni::{Arguments, Call};
use netlink::{Guid, Mac};

use crate::accepted;

/// The input is the variable's value.
pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pairs = text.split(';').filter(|pair| !pair.trim().is_empty());
    let Ok(arguments) = Arguments::parse(&text) else {
        assert!(pairs.clone().any(|pair| !pair.contains('=')));
        return false;
    };
    let pairs: Vec<(&str, &str)> = pairs.map(|pair| pair.split_once('=').unwrap()).collect();
    for (key, value) in &pairs {
        let last = pairs
            .iter()
            .rfind(|(other, _)| other.trim() == key.trim())
            .unwrap()
            .1
            .trim();
        assert_eq!(arguments.get(key.trim()).unwrap_or_default(), last);
        value
            .parse::<Mac>()
            .iter()
            .for_each(|mac| assert_eq!(mac.to_string().parse::<Mac>().unwrap(), *mac));
        value
            .parse::<Guid>()
            .iter()
            .for_each(|guid| assert_eq!(guid.to_string().parse::<Guid>().unwrap(), *guid));
    }
    assert_eq!(
        arguments.pod().is_some(),
        arguments.get("K8S_POD_NAME").is_some()
    );

    let mut call = Call::from_config("cni-sriov-rdma", br#"{"name": "rail"}"#.into()).unwrap();
    call.arguments = arguments;
    let has_good_mac = call
        .arguments
        .get("MAC")
        .is_none_or(|text| text.parse().is_ok_and(Mac::is_assignable));
    assert_eq!(
        accepted(cni_sriov_rdma::Settings::from_call(&call)).is_some(),
        has_good_mac
    );
    let Some(request) = accepted(ipam_whereabouts_rs::parse_request(&call)) else {
        return false;
    };
    assert!(request.addresses.len() <= 64 && request.gateways.len() <= 64);
    for requested in request.addresses {
        // Another spelling of an IPv4 address would get past its exclusion.
        assert_eq!(requested.address, requested.address.to_canonical());
        assert!(
            requested
                .cidr
                .is_none_or(|cidr| cidr.ip() == requested.address)
        );
    }
    has_good_mac
}
