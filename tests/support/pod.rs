//! A pod's sandbox, as a runtime describes it to a plugin.

use sandbox::{Liveness, Observer};

use crate::{Netns, unique, wait_until};

/// A pod in the Kubernetes namespace `default`.
#[derive(Debug)]
pub struct Pod {
    /// `K8S_POD_NAME`.
    pub name: String,
    /// `CNI_CONTAINERID`: 64 hex digits, as containerd's are.
    pub container_id: String,
    /// `K8S_POD_UID`.
    pub uid: String,
    /// The pod's network namespace.
    pub netns: Netns,
}

impl Pod {
    /// A new pod with a name of its own.
    pub fn create() -> Self {
        Self::named(&unique("pod"))
    }

    /// A new sandbox for a pod of this name, as a StatefulSet's replacement is.
    pub fn named(name: &str) -> Self {
        let netns = Netns::new("sandbox");
        let hex = format!("{:032x}", sandbox::digest(&[name, netns.name()]));
        let uid = [
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ]
        .join("-");
        Self {
            name: name.to_owned(),
            container_id: hex.repeat(2),
            uid,
            netns,
        }
    }

    /// Destroys its namespace with no DEL, and waits until the kernel has let go of that.
    pub fn crash(&self) {
        let sandbox = Observer::new()
            .unwrap()
            .identify(&self.netns.open(), self.netns.path())
            .unwrap();
        self.netns.destroy();
        wait_until("the sandbox is gone", || {
            matches!(Observer::new().unwrap().liveness(&sandbox), Liveness::Gone)
        });
    }

    /// `CNI_ARGS` as Multus writes them.
    pub fn arguments(&self) -> String {
        let Self {
            name,
            container_id,
            uid,
            ..
        } = self;
        format!(
            "IgnoreUnknown=true;K8S_POD_NAMESPACE=default;K8S_POD_NAME={name};\
             K8S_POD_INFRA_CONTAINER_ID={container_id};K8S_POD_UID={uid}"
        )
    }
}
