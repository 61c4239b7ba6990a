//! Other projects' custom resources.

use serde_json::{Value, json};

use crate::operator::Deployment;
use crate::wait_until;

/// The definition of a namespaced resource that takes any content.
pub fn definition(api_version: &str, kind: &str, plural: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]
        }
    })
}

impl Deployment {
    /// Creates or updates a NetworkAttachmentDefinition in the test's namespace, and Multus's resource before it.
    pub fn apply_nad(&self, nad: &Value) {
        let (mut nad, version, kind) = (
            nad.clone(),
            "k8s.cni.cncf.io/v1",
            "NetworkAttachmentDefinition",
        );
        self.define(version, kind, "network-attachment-definitions");
        (nad["apiVersion"], nad["kind"]) = (json!(version), json!(kind));
        nad["metadata"]["namespace"] = json!(self.cluster.namespace);
        self.apply_object(&nad);
    }

    /// Applies a [`definition`], and waits until its resource is served.
    pub fn define(&self, api_version: &str, kind: &str, plural: &str) {
        self.apply_object(&definition(api_version, kind, plural));
        let group = api_version.split_once('/').unwrap().0;
        let (cluster, client) = (&self.cluster, &self.cluster.client);
        wait_until("the resource is served", || {
            cluster
                .block_on(client.list_api_groups())
                .unwrap()
                .groups
                .iter()
                .any(|served| served.name == group)
                && (cluster.block_on(client.list_api_group_resources(api_version))).is_ok_and(
                    |served| {
                        served
                            .resources
                            .iter()
                            .any(|resource| resource.name == plural)
                    },
                )
        });
    }
}
