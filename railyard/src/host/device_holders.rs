//! Which pod has which device, as the kubelet says.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use kubelet::Client;

/// The pod to which the kubelet has given a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// The resource under which the pod got the device.
    pub resource: String,
    /// `namespace/name`.
    pub pod: String,
}

/// The holders by the IDs of their devices.
pub type Holders = BTreeMap<String, Assignment>;

pub async fn ask_kubelet(kubelet_dir: &Path) -> Result<Holders> {
    let client = Client::connect(&kubelet_dir.join(kubelet::POD_RESOURCES)).await?;
    let mut holders = Holders::new();
    for pod in client.pod_resources().await? {
        for (resource, id) in pod.devices() {
            let holder = Assignment {
                resource: resource.to_owned(),
                pod: format!("{}/{}", pod.namespace, pod.name),
            };
            holders.insert(id.to_owned(), holder);
        }
    }
    Ok(holders)
}
