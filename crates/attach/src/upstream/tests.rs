//! Upstream's cache files, of each plugin and of older releases.

use netlink::{Guid, Mac, VfLinkState, VfSetting, VlanProtocol};
use serde_json::Value;

use vf::{DeviceChange, OriginalLink, RdmaSetting};

use super::cache::{Writer, decode};

const SRIOV: &[u8] = include_bytes!("../../../vf/fixtures/sriov.json");
const UNTAGGED: VfSetting = VfSetting::Vlan {
    id: 0,
    qos: 0,
    protocol: VlanProtocol::Dot1Q,
};

#[test]
fn sriovs_file_restores_the_macs_the_mtu_and_only_the_settings_that_its_config_had() {
    let cached = decode(Writer::Sriov, SRIOV).unwrap();
    assert_eq!(
        (cached.network.as_deref(), cached.plan.index),
        (Some("rail"), Some(1))
    );
    assert_eq!(
        cached.plan.original.settings,
        [
            VfSetting::Mac(Mac::default()),
            UNTAGGED,
            VfSetting::Trust(false)
        ]
    );
    let mac = "6e:33:ee:c4:7d:8b".parse().ok();
    let link = OriginalLink {
        name: "ens1f0v1".into(),
        mac,
        mtu: Some(1500),
        ..OriginalLink::default()
    };
    assert_eq!(cached.plan.original.link, Some(link));
}

#[test]
fn an_older_releases_file_of_a_dpdk_vf_has_no_link() {
    let mut file: Value = serde_json::from_slice(SRIOV).unwrap();
    let before = file["OrigVfState"].as_object_mut().unwrap();
    before.retain(|key, _| !["Trust", "VlanProto", "MTU"].contains(&key.as_str()));
    before.extend([
        ("HostIFName".into(), "".into()),
        ("EffectiveMAC".into(), "".into()),
    ]);
    let original = decode(Writer::Sriov, file.to_string().as_bytes())
        .unwrap()
        .plan
        .original;
    assert_eq!((original.link, original.settings[1]), (None, UNTAGGED));
}

#[test]
fn ib_sriovs_file_takes_the_pods_guid_away_and_rebinds() {
    let plan = decode(
        Writer::IbSriov,
        include_bytes!("../../../vf/fixtures/ib-sriov.json"),
    )
    .unwrap()
    .plan;
    let guids = [
        VfSetting::NodeGuid(Guid::UNSET),
        VfSetting::PortGuid(Guid::UNSET),
    ];
    assert_eq!(
        plan.settings_after_undo(),
        [&[VfSetting::LinkState(VfLinkState::Auto)][..], &guids].concat()
    );
    assert!(plan.changes.contains(&DeviceChange::Rebind) && plan.moves_rdma());
    assert_eq!(plan.original.link.unwrap().name, "ibs1f0v1");
}

#[test]
fn rdmas_file_has_both_names_and_the_forks_traffic_class() {
    let mut file: Value =
        serde_json::from_slice(include_bytes!("../../../vf/fixtures/rdma.json")).unwrap();
    file["rdmaQoS"] = serde_json::json!({"tos": 0, "tc": 96});
    let plan = decode(Writer::Rdma, file.to_string().as_bytes())
        .unwrap()
        .plan;
    assert_eq!(plan.rdma_name(), Some("rail0"));
    let rdma = plan.original.rdma.unwrap();
    assert_eq!(
        (rdma.name.as_str(), rdma.settings),
        ("mlx5_3", vec![RdmaSetting::TrafficClass(Some(96))])
    );
}

#[test]
fn a_file_that_is_cut_short_is_an_error() {
    for length in 0..SRIOV.trim_ascii_end().len() {
        assert!(decode(Writer::Sriov, &SRIOV[..length]).is_err(), "{length}");
    }
}
