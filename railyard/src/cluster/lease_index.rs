//! The list of one node's Leases, which the controller keeps in a ConfigMap for that node's agent.
//!
//! The API server matches every write of a Lease against every watch of Leases, and charges the writer for them all. A
//! watch of one ConfigMap by name costs nothing when another is written. An index is only a hint: an agent reads each
//! Lease itself before it acts.

use std::collections::BTreeMap;

use addresses::lease::{AddressKey, Stored};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Marks the ConfigMaps that are indexes.
pub const LABEL: &str = "railyard.cni/lease-index";
const FORMAT: &str = "1";

/// One Lease of an index.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IndexedLease {
    #[serde(flatten)]
    pub address_key: AddressKey,
    pub resource_version: String,
}

/// The Leases of a node's pods, devices and PFs, as the controller last saw them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseIndex {
    pub node: String,
    pub leases: Vec<IndexedLease>,
}

impl LeaseIndex {
    /// The name of a node's ConfigMap. The node's own name may be too long for a prefix.
    pub fn name_for(node: &str) -> String {
        format!("railyard-leases-{}", sandbox::hex_digest(&[node]))
    }

    /// None for another format, which the controller replaces and an agent does without.
    pub fn from_object(object: ConfigMap) -> Option<Self> {
        let mut data = object.data?;
        let index = Self {
            node: data.remove("node")?,
            leases: serde_json::from_str(data.get("leases")?).ok()?,
        };
        let is_valid =
            data.get("format")? == FORMAT && object.metadata.name? == Self::name_for(&index.node);
        is_valid.then_some(index)
    }

    pub fn to_object(&self) -> ConfigMap {
        let data = [
            ("format".into(), FORMAT.into()),
            ("node".into(), self.node.clone()),
            ("leases".into(), json!(self.leases).to_string()),
        ];
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(Self::name_for(&self.node)),
                labels: Some(BTreeMap::from([(LABEL.into(), "true".into())])),
                ..ObjectMeta::default()
            },
            data: Some(data.into()),
            ..ConfigMap::default()
        }
    }

    /// Whether the index has this very revision of a Lease.
    pub fn lists(&self, Stored { lease, revision }: &Stored) -> bool {
        self.leases.iter().any(|listed| {
            listed.address_key == lease.address_key
                && listed.resource_version == revision.resource_version
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written_and_a_later_format_is_passed_over() {
        let text = include_str!("lease-index-1.json");
        let object: ConfigMap = serde_json::from_str(text).unwrap();
        let index = LeaseIndex {
            node: "gpu-17".into(),
            leases: vec![IndexedLease {
                address_key: AddressKey::new("blue", "192.168.8.40".parse().unwrap()),
                resource_version: "41".into(),
            }],
        };
        assert_eq!(index.to_object(), object);
        assert_eq!(LeaseIndex::from_object(object), Some(index));
        let later = text.replace(r#""format": "1""#, r#""format": "2""#);
        assert_eq!(
            LeaseIndex::from_object(serde_json::from_str(&later).unwrap()),
            None
        );
    }
}
