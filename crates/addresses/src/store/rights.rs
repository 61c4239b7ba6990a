//! What the API server lets the plugins do.

use anyhow::{Context, Result};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::Resource;
use kube::api::PostParams;
use kube::core::Request;
use serde_json::json;

use super::{Answer, LeaseStore};
use crate::deadline::Deadline;
use crate::protocol::retry;

const VERBS: [&str; 5] = ["get", "list", "create", "update", "delete"];

impl LeaseStore {
    /// The verbs on Leases that the protocol needs and the credential lacks. Asking stores nothing.
    pub async fn missing_rights(&self, deadline: &Deadline) -> Result<Vec<&'static str>> {
        let mut missing = Vec::new();
        for verb in VERBS {
            if !retry(self, deadline, || self.may(verb)).await? {
                missing.push(verb);
            }
        }
        Ok(missing)
    }

    async fn may(&self, verb: &str) -> Answer<bool> {
        let (server, group) = (self.server(), "coordination.k8s.io");
        let asked = json!({"group": group, "resource": "leases", "namespace": server.namespace().await?, "verb": verb});
        let body = serde_json::to_vec(&json!({"spec": {"resourceAttributes": asked}}))
            .context("cannot encode a review")?;
        let request = Request::new(SelfSubjectAccessReview::url_path(&(), None))
            .create(&PostParams::default(), body);
        match server.send::<SelfSubjectAccessReview>(request).await? {
            Ok(review) => Ok(review.status.is_some_and(|status| status.allowed)),
            Err(status) => {
                Err(server.unexpected(&status, "see that it serves authorization.k8s.io/v1"))
            }
        }
    }
}
