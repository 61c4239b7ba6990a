//! Every stored format as it was released. A fixture is never edited: a new version gets a new one.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::fs;
use std::path::Path;
use std::time::Duration;

use addresses::config::KUBECONFIG;
use addresses::lease::{Holder, Lease, Revision, Slot, Stored, Tenant};
use addresses::node::{Claim, Identity, LabelCache, LocalNode, Node, Noted, Record};
use addresses::store::{ApiServer, FileStore, Location, Query, Store, object};
use model::Pod;
use netlink::PeerId;
use sandbox::{Owner, Sandbox};
use serde_json::{Value, json};

const LEASE: &str = include_str!("fixtures/lease-1.json");
const EXCLUSION: &str = include_str!("fixtures/exclusion-1.json");
const RECORD: &str = include_str!("fixtures/record-1.json");
const RECORD_ON_FILES: &str = include_str!("fixtures/record-on-files-1.json");
const LABELS: &str = include_str!("fixtures/labels-1.json");

fn tenant() -> Tenant {
    let (container_id, ifname, network) = (
        "c1".parse().unwrap(),
        "net1".parse().unwrap(),
        "rail0".parse().unwrap(),
    );
    let (boot_id, path) = ("b1".into(), "/run/netns/a".into());
    Tenant {
        owner: Owner {
            container_id,
            ifname,
            network,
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
            boot_id,
            path,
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

fn blue(address: &str) -> Slot {
    Slot::new("blue", address.parse().unwrap())
}

fn folder_with(path: &str, content: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
    fs::write(folder.path().join(path), content).unwrap();
    folder
}

#[tokio::test]
async fn a_lease_and_an_exclusion_are_read_and_written_as_released() {
    let allocation = Lease::new(blue("192.168.8.40"), Holder::Tenant(Box::new(tenant())));
    let exclusion = Lease::new(
        Slot::new("", "fd00:8::a".parse().unwrap()),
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
        let folder = folder_with(file, fixture);
        let listed = FileStore::new(folder.path())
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
    let folder = folder_with(
        "blue.192.168.8.40.json",
        &LEASE.replace(r#"format":"1""#, r#"format":"2""#),
    );
    let store = FileStore::new(folder.path());
    assert!(matches!(
        store.list(&Query::All).await.unwrap()[0].lease.holder,
        Holder::Unknown(_)
    ));
    assert_eq!(store.list(&Query::Node("gpu-7".into())).await.unwrap(), []);
}

#[test]
fn a_record_is_read_and_written_as_released() {
    let key = tenant().owner.key();
    let folder = folder_with(&format!("ipam/released/{key}.json"), RECORD);
    let node = LocalNode::new(
        identity(),
        folder.path(),
        Location::Kubeconfig(KUBECONFIG.into()),
        Duration::ZERO,
    );
    let claims = vec![
        Claim {
            slot: blue("192.168.8.99"),
            revision: None,
        },
        Claim {
            slot: blue("192.168.8.40"),
            revision: Some(revision()),
        },
    ];
    let record = Record {
        tenant: tenant(),
        is_given: true,
        claims,
    };
    assert_eq!(node.load(&key).unwrap(), Noted::Released(record.clone()));
    node.save(&key, &record).unwrap();
    assert_eq!(
        fs::read_to_string(folder.path().join(format!("ipam/attached/{key}.json"))).unwrap(),
        RECORD.trim()
    );
}

#[test]
fn a_record_of_the_file_store_with_nothing_optional_leads_del_to_that_store() {
    let key = tenant().owner.key();
    let folder = folder_with(&format!("ipam/released/{key}.json"), RECORD_ON_FILES);
    let node = LocalNode::new(
        identity(),
        folder.path(),
        Location::Kubeconfig(KUBECONFIG.into()),
        Duration::ZERO,
    );
    let node = node.following(&key).unwrap();
    assert_eq!(
        *node.store(),
        Location::Folder("/var/lib/cni/railyard/leases".into())
    );
    let tenant = Tenant {
        pod: None,
        machine_id: None,
        sandbox: None,
        ..tenant()
    };
    assert_eq!(
        node.load(&key).unwrap(),
        Noted::Released(Record {
            tenant,
            is_given: true,
            claims: Vec::new()
        })
    );
}

#[test]
fn cached_labels_are_read_as_released_in_their_own_boot_only() {
    let folder = folder_with("ipam/labels.json", LABELS);
    let cached = |identity| {
        LabelCache::new(
            folder.path(),
            &identity,
            ApiServer::of_kubeconfig(Path::new("/")),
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
