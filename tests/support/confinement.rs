//! The chart's admission policies that confine each node to its own Leases.

use serde_json::Value;

use crate::operator::{Deployment, manifest};
use crate::{lab, sh, try_sh, wait_until};

const POLICIES: [&str; 3] = ["railyard-dra", "railyard-leases", "railyard-tokens"];

pub(crate) fn includes(object: &Value) -> bool {
    POLICIES
        .iter()
        .any(|name| object["metadata"]["name"] == *name)
}

/// The policies, which end with this value because they would bind the tokens of later tests.
pub struct Confinement(());

impl Confinement {
    /// Applies the policies, and waits until they hold.
    pub fn apply(deployment: &Deployment) -> Self {
        let confinement = Self(());
        let mut objects = manifest(&deployment.cluster.namespace);
        // The wait is for this policy, so it comes last.
        objects.sort_by_key(|object| object["metadata"]["name"] == "railyard-tokens");
        for object in objects.iter().filter(|object| includes(object)) {
            deployment.apply_object(object);
        }
        Self::wait_until_in_force(deployment);
        confinement
    }

    /// For a test in which Helm makes the policies. Deletes the cluster-wide objects that Helm would refuse to adopt.
    pub fn left_to_helm() -> Self {
        sh(&format!(
            "kubectl delete --ignore-not-found -f {:?}",
            lab::repository("deploy/railyard.yaml")
        ));
        Self(())
    }

    /// The API server loads policies some time after their creation.
    pub fn wait_until_in_force(deployment: &Deployment) {
        let (token, namespace) = (
            deployment.token_of("railyard-agent"),
            &deployment.cluster.namespace,
        );
        wait_until("the policies hold", || {
            try_sh(&format!(
                "kubectl --token {token} -n {namespace} create token railyard-plugins"
            ))
            .is_err_and(|refusal| refusal.contains("railyard-tokens"))
        });
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        let kinds = "validatingadmissionpolicy,validatingadmissionpolicybinding";
        _ = try_sh(&format!(
            "kubectl delete --ignore-not-found {kinds} {}",
            POLICIES.join(" ")
        ));
    }
}
