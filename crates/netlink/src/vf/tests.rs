//! The messages that the lab's NIC refuses, against the layouts of `linux/if_link.h` on a little-endian machine.

use super::*;

fn bytes_of(setting: VfSetting) -> Vec<u8> {
    let message = request(7, 3, setting);
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

/// The attribute inside `IFLA_VFINFO_LIST` and `IFLA_VF_INFO`, as its kind and value.
fn innermost(setting: VfSetting) -> (u16, Vec<u8>) {
    let bytes = bytes_of(setting);
    assert_eq!(bytes[4..8], 7_u32.to_ne_bytes());
    let unwrap = |(_, bytes): &(u16, Vec<u8>)| {
        let [attribute] = &attributes(bytes).unwrap()[..] else {
            panic!("not one attribute: {bytes:?}")
        };
        (attribute.kind(), attribute.value().to_vec())
    };
    let list = unwrap(&(0, bytes[16..].to_vec()));
    let info = unwrap(&list);
    assert_eq!((list.0, info.0), (22, 1));
    unwrap(&info)
}

#[test]
fn a_guid_follows_the_padded_index_in_host_order() {
    let guid = "02:40:00:ff:fe:00:00:01".parse().unwrap();
    let value = vec![3, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0xfe, 0xff, 0, 0x40, 2];
    assert_eq!(innermost(VfSetting::NodeGuid(guid)), (10, value.clone()));
    assert_eq!(innermost(VfSetting::PortGuid(guid)), (11, value));
}

#[test]
fn link_states_and_rates_have_the_kernels_numbers() {
    for (state, number) in [
        (VfLinkState::Auto, 0),
        (VfLinkState::Enable, 1),
        (VfLinkState::Disable, 2),
    ] {
        assert_eq!(
            innermost(VfSetting::LinkState(state)),
            (5, vec![3, 0, 0, 0, number, 0, 0, 0])
        );
    }
    assert_eq!(
        innermost(VfSetting::Rate { min: 10, max: 256 }),
        (6, vec![3, 0, 0, 0, 10, 0, 0, 0, 0, 1, 0, 0])
    );
}

#[test]
fn an_outer_tag_has_its_protocol_in_network_order() {
    let (kind, list) = innermost(VfSetting::Vlan {
        id: 100,
        qos: 5,
        protocol: VlanProtocol::Dot1Ad,
    });
    assert_eq!(
        (kind, list),
        (
            12,
            vec![
                20, 0, 1, 0, 3, 0, 0, 0, 100, 0, 0, 0, 5, 0, 0, 0, 0x88, 0xa8, 0, 0
            ]
        )
    );
}

#[test]
fn a_setting_reads_back_for_its_own_vf_only() {
    for setting in [
        VfSetting::Vlan {
            id: 100,
            qos: 5,
            protocol: VlanProtocol::Dot1Ad,
        },
        VfSetting::Rate { min: 10, max: 256 },
        VfSetting::LinkState(VfLinkState::Disable),
        VfSetting::NodeGuid(Guid(0x0102_0304_0506_0708)),
        VfSetting::PortGuid(Guid(9)),
    ] {
        assert_eq!(settings_in(&bytes_of(setting)).unwrap(), [(3, setting)]);
    }
}

#[test]
fn a_switch_that_the_driver_lacks_is_not_reported_as_off() {
    assert_eq!(
        setting_in(TRUST, &[3, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]),
        None
    );
    assert_eq!(
        setting_in(TRUST, &[3, 0, 0, 0, 0, 0, 0, 0]),
        Some((3, VfSetting::Trust(false)))
    );
}

/// A setting that is written and never read would pass every CHECK, and no DEL would restore it.
#[test]
fn every_kind_of_setting_is_read_back_as_it_was_written() {
    let mut next = Some(VfSetting::Mac(Mac([2, 0, 0, 0, 0, 1])));
    while let Some(setting) = next {
        assert_eq!(settings_in(&bytes_of(setting)).unwrap(), [(3, setting)]);
        // The match has no default, so a new kind does not compile until it is in this chain.
        next = match setting {
            VfSetting::Mac(_) => Some(VfSetting::Vlan {
                id: 100,
                qos: 5,
                protocol: VlanProtocol::Dot1Ad,
            }),
            VfSetting::Vlan { .. } => Some(VfSetting::Rate { min: 10, max: 256 }),
            VfSetting::Rate { .. } => Some(VfSetting::SpoofCheck(true)),
            VfSetting::SpoofCheck(_) => Some(VfSetting::Trust(true)),
            VfSetting::Trust(_) => Some(VfSetting::LinkState(VfLinkState::Disable)),
            VfSetting::LinkState(_) => Some(VfSetting::NodeGuid(Guid(1))),
            VfSetting::NodeGuid(_) => Some(VfSetting::PortGuid(Guid(2))),
            VfSetting::PortGuid(_) => None,
        };
    }
}
