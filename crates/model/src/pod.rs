//! A pod, and one of its interfaces.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::{ContainerId, InterfaceName};

/// The Kubernetes pod that a call is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pod {
    /// The pod's namespace; empty if the runtime did not say.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID, which older runtimes leave out.
    pub uid: Option<String>,
}

impl Display for Pod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// One interface of one pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attachment {
    /// `CNI_CONTAINERID`.
    #[serde(rename = "containerID")]
    pub container_id: ContainerId,
    /// `CNI_IFNAME`.
    pub ifname: InterfaceName,
}

impl Display for Attachment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} of container {}",
            self.ifname, self.container_id
        )
    }
}
