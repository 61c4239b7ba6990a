//! What is stored on a node: journals, pending releases, node records, the labels, Leases and the call log. Each is read from a
//! real file, by the code that reads it there.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use addresses::config::KUBECONFIG;
use addresses::lease::{AddressKey, Holder, Stored};
use addresses::node::{Identity, LabelCache, LocalNode, NodeState, RecordState};
use addresses::store::{ApiServer, FileStore, Location, Store, object};
use cni::call_log::Follower;
use sandbox::record::{self, Found, Record};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};
use vf::{Journal, PendingRelease};

use crate::{accepted, assert_stays_in_its_directory};

/// The paths from which the input is read. All are links to one file, which is written once.
const LINK_PATHS: [&str; 3] = [
    "ipam/attached/key.json",
    "ipam/labels.json",
    "leases/blue.192.168.8.40.json",
];

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().unwrap();
    static DATA_DIR: TempDir = data_dir();
}

fn data_dir() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("input"), "").unwrap();
    for link_path in LINK_PATHS.map(|link_path| directory.path().join(link_path)) {
        fs::create_dir_all(link_path.parent().unwrap()).unwrap();
        fs::hard_link(directory.path().join("input"), link_path).unwrap();
    }
    directory
}

/// The input is a file's content, which is read as each format.
pub fn check(input: &[u8]) -> bool {
    let directory: PathBuf = DATA_DIR.with(|directory| directory.path().into());
    let file = directory.join("input");
    fs::write(&file, "").unwrap();
    let mut call_log = Follower::from_end(&file);
    fs::write(&file, input).unwrap();
    let identity = Identity {
        name: "gpu-7".into(),
        machine_id: None,
        product_uuid: None,
        boot_id: "b1".into(),
    };

    let journal = whole::<Journal>(&file);
    journal
        .iter()
        .for_each(|journal| assert_stays_in_its_directory(&journal.plan.device.to_string()));
    let calls = call_log.read().unwrap();
    assert!(calls.len() <= input.iter().filter(|&&byte| byte == b'\n').count());
    let labels = LabelCache::new(&directory, &identity, ApiServer::from_kubeconfig(&file)).fresh();
    let formats = [
        journal.is_some(),
        whole::<PendingRelease>(&file).is_some(),
        !calls.is_empty(),
        labels.is_some(),
        is_node_record(&directory, identity),
        is_lease(&directory, input),
    ];
    formats.contains(&true)
}

/// A record that opens is the same after it has been written again.
fn whole<T: Record + Debug + PartialEq>(file: &Path) -> Option<T> {
    let Found::Whole(read) = accepted(record::read::<T>(file))? else {
        return None;
    };
    assert_eq!(
        serde_json::from_slice::<T>(&record::encode(&read).unwrap()).unwrap(),
        read
    );
    Some(read)
}

fn is_node_record(directory: &Path, identity: Identity) -> bool {
    let node = LocalNode::new(
        identity,
        directory,
        Location::Kubeconfig(KUBECONFIG.into()),
        Duration::ZERO,
    )
    .in_container();
    let Some(RecordState::Attached(record)) = accepted(node.load("key")) else {
        return false;
    };
    record
        .reservations
        .iter()
        .for_each(|reservation| assert_stays_in_its_directory(&reservation.address_key.name()));
    node.save("copy", &record).unwrap();
    assert_eq!(node.load("copy").unwrap(), RecordState::Attached(record));
    true
}

fn is_lease(directory: &Path, input: &[u8]) -> bool {
    let (store, address_key) = (
        FileStore::new(&directory.join("leases")),
        AddressKey::new("blue", [192, 168, 8, 40].into()),
    );
    if let Ok(stored) = RUNTIME.with(|runtime| runtime.block_on(store.get(&address_key))) {
        // Whatever a file holds, its address is not given out again.
        assert_eq!(
            stored.map(|stored| stored.lease.address_key),
            (!input.is_empty()).then_some(address_key)
        );
    }
    // The API server's objects are the file store's, without the wrapping.
    let Ok(json) = serde_json::from_slice::<Value>(input) else {
        return false;
    };
    let object = serde_json::from_value(json.get("lease").unwrap_or(&json).clone());
    let Some(Stored { lease, revision }) = object.ok().as_ref().and_then(object::decode) else {
        return false;
    };
    assert_stays_in_its_directory(&lease.address_key.name());
    if !matches!(lease.holder, Holder::Unknown(_)) {
        assert_eq!(
            object::decode(&object::encode(&lease, Some(&revision))),
            Some(Stored { lease, revision })
        );
    }
    true
}
