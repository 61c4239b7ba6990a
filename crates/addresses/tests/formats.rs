//! Every stored format as it was released. A fixture is never edited: a new version gets a new one.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::fs;
use std::path::Path;
use std::time::Duration;

use addresses::config::KUBECONFIG;
use addresses::lease::{
    AddressKey, DeviceHolder, Holder, Lease, PfAddress, PodHolder, Revision, Stored,
};
use addresses::node::{
    AttachmentRecord, DeviceRecord, Identity, LabelCache, LocalNode, NodeState, RecordState,
    Reservation,
};
use addresses::store::{ApiServer, FileStore, Location, Query, Store, object};
use model::Pod;
use netlink::PeerId;
use sandbox::{Owner, Sandbox};
use serde_json::{Value, json};

const LEASE: &str = include_str!("fixtures/lease-1.json");
const EXCLUSION: &str = include_str!("fixtures/exclusion-1.json");
const PF_EXCLUSION: &str = include_str!("fixtures/pf-exclusion-1.json");
const RECORD: &str = include_str!("fixtures/record-1.json");
const RECORD_ON_FILES: &str = include_str!("fixtures/record-on-files-1.json");
const DEVICE_LEASE: &str = include_str!("fixtures/device-lease-2.json");
const DEVICE_RECORD: &str = include_str!("fixtures/device-record-1.json");
const LABELS: &str = include_str!("fixtures/labels-1.json");

fn pod_holder() -> PodHolder {
    PodHolder {
        owner: Owner {
            container_id: "c1".parse().unwrap(),
            ifname: "net1".parse().unwrap(),
            network: "rail0".parse().unwrap(),
        },
        pod: Some(Pod {
            namespace: "default".into(),
            name: "w0".into(),
            uid: Some("u1".into()),
        }),
        node: "gpu-7".into(),
        machine_id: Some("m1".into()),
        product_uuid: None,
        sandbox: Some(Sandbox {
            boot_id: "b1".into(),
            path: "/run/netns/a".into(),
            cookie: 7,
            host_cookie: 1,
            peer_id: PeerId(1_073_741_831),
        }),
    }
}

fn identity() -> Identity {
    Identity {
        name: "gpu-7".into(),
        machine_id: Some("m1".into()),
        product_uuid: None,
        boot_id: "b1".into(),
    }
}

fn revision() -> Revision {
    Revision {
        uid: "i1".into(),
        resource_version: "r1".into(),
    }
}

fn blue(address: &str) -> AddressKey {
    AddressKey::new("blue", address.parse().unwrap())
}

fn directory_with(path: &str, content: &str) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir_all(directory.path().join(path).parent().unwrap()).unwrap();
    fs::write(directory.path().join(path), content).unwrap();
    directory
}

#[test]
fn the_exclusion_of_a_pfs_address_is_read_and_written_as_released() {
    let sample: object::Object = serde_json::from_str(PF_EXCLUSION).unwrap();
    let pf = PfAddress {
        node: "gpu-17".into(),
        pf: "rail0".into(),
        address: "192.168.8.1/24".parse().unwrap(),
    };
    let exclusion = Lease::for_pf("", &pf);
    assert_eq!(object::decode(&sample).unwrap().lease, exclusion);
    assert_eq!(object::encode(&exclusion, None), sample);
}

#[tokio::test]
async fn a_lease_and_an_exclusion_are_read_and_written_as_released() {
    let allocation = Lease::new(blue("192.168.8.40"), Holder::Pod(Box::new(pod_holder())));
    let exclusion = Lease::new(
        AddressKey::new("", "fd00:8::a".parse().unwrap()),
        Holder::Excluded {
            reason: "a probe".into(),
        },
    );
    for (file, fixture, lease) in [
        ("blue.192.168.8.40.json", LEASE, allocation),
        ("fd00-8-0-0-0-0-0-a.json", EXCLUSION, exclusion),
    ] {
        let written = json!(object::encode(&lease, Some(&revision())));
        assert_eq!(
            written,
            serde_json::from_str::<Value>(fixture).unwrap()["lease"]
        );
        let directory = directory_with(file, fixture);
        let listed = FileStore::new(directory.path())
            .list(&Query::All)
            .await
            .unwrap();
        assert_eq!(
            listed,
            [Stored {
                lease,
                revision: revision()
            }]
        );
    }
}

#[tokio::test]
async fn a_lease_of_a_later_format_holds_its_address_and_belongs_to_no_node() {
    let directory = directory_with(
        "blue.192.168.8.40.json",
        &LEASE.replace(r#"format":"1""#, r#"format":"3""#),
    );
    let store = FileStore::new(directory.path());
    assert!(matches!(
        store.list(&Query::All).await.unwrap()[0].lease.holder,
        Holder::Unknown(_)
    ));
    assert_eq!(store.list(&Query::Node("gpu-7".into())).await.unwrap(), []);
}

#[test]
fn a_record_is_read_and_written_as_released() {
    let key = pod_holder().owner.key();
    let directory = directory_with(&format!("ipam/released/{key}.json"), RECORD);
    let node = LocalNode::new(
        identity(),
        directory.path(),
        Location::Kubeconfig(KUBECONFIG.into()),
        Duration::ZERO,
    );
    let reservations = vec![
        Reservation {
            address_key: blue("192.168.8.99"),
            revision: None,
        },
        Reservation {
            address_key: blue("192.168.8.40"),
            revision: Some(revision()),
        },
    ];
    let record = AttachmentRecord {
        pod_holder: pod_holder(),
        is_given: true,
        reservations,
        device: None,
    };
    assert_eq!(
        node.load(&key).unwrap(),
        RecordState::Released(record.clone())
    );
    node.save(&key, &record).unwrap();
    assert_eq!(
        fs::read_to_string(directory.path().join(format!("ipam/attached/{key}.json"))).unwrap(),
        RECORD.trim()
    );
}

#[test]
fn a_record_of_the_file_store_with_nothing_optional_leads_del_to_that_store() {
    let key = pod_holder().owner.key();
    let directory = directory_with(&format!("ipam/released/{key}.json"), RECORD_ON_FILES);
    let node = LocalNode::new(
        identity(),
        directory.path(),
        Location::Kubeconfig(KUBECONFIG.into()),
        Duration::ZERO,
    );
    let node = node.with_store_of_record(&key).unwrap();
    assert_eq!(
        *node.store(),
        Location::Directory("/var/lib/cni/railyard/leases".into())
    );
    let pod_holder = PodHolder {
        pod: None,
        machine_id: None,
        sandbox: None,
        ..pod_holder()
    };
    assert_eq!(
        node.load(&key).unwrap(),
        RecordState::Released(AttachmentRecord {
            pod_holder,
            is_given: true,
            reservations: Vec::new(),
            device: None,
        })
    );
}

#[test]
fn cached_labels_are_read_as_released_in_their_own_boot_only() {
    let directory = directory_with("ipam/labels.json", LABELS);
    let cached = |identity| {
        LabelCache::new(
            directory.path(),
            &identity,
            ApiServer::from_kubeconfig(Path::new("/")),
        )
        .fresh()
    };
    assert_eq!(
        cached(identity()),
        Some([("rack".into(), "7".into())].into())
    );
    assert_eq!(
        cached(Identity {
            boot_id: "b2".into(),
            ..identity()
        }),
        None
    );
}

fn device_holder() -> DeviceHolder {
    DeviceHolder {
        user: Some(pod_holder()),
        ..identity().device_holder(
            &"0000:3b:00.2".parse().unwrap(),
            Path::new(model::DEFAULT_DATA_DIR),
        )
    }
}

#[test]
fn a_devices_lease_is_read_and_written_as_released() {
    let sample: object::Object = serde_json::from_str(DEVICE_LEASE).unwrap();
    let lease = Lease {
        pending_exclusion: Some("a printer".into()),
        ..Lease::for_device(&blue("192.168.8.40"), &device_holder())
    };
    assert_eq!(object::decode(&sample).unwrap().lease, lease);
    assert_eq!(object::encode(&lease, None), sample);
}

#[test]
fn a_devices_record_is_read_and_written_as_released() {
    let path = "ipam/devices/0000:3b:00.2.json";
    let directory = directory_with(path, DEVICE_RECORD);
    let store = Location::Kubeconfig(KUBECONFIG.into());
    let node = LocalNode::new(identity(), directory.path(), store, Duration::ZERO);
    let record = DeviceRecord {
        holder: device_holder(),
        given: vec![blue("192.168.8.40")],
        reservations: vec![Reservation {
            address_key: blue("192.168.8.40"),
            revision: Some(revision()),
        }],
        confirmed_until: 4711,
    };
    assert_eq!(node.devices().unwrap(), std::slice::from_ref(&record));
    node.save_device(&record).unwrap();
    let written = fs::read_to_string(directory.path().join(path)).unwrap();
    assert_eq!(written, DEVICE_RECORD.trim());
}
