//! Which IPAM may allocate, as an admission policy that the API server enforces.
//!
//! Each allocation is a write, so refusing writes holds ADDs on every node at once and costs the others no request.
//! Freeing is never refused.

use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::whereabouts::{self, Kind};
use crate::cluster::leases::LeaseClient;

const NAME: &str = "railyard-migration";
const GROUP: &str = "admissionregistration.k8s.io";
const STATE: &str = "railyard.cni/migration";
const FORMAT: &str = "railyard.cni/format";
/// Every Lease that an ADD makes has this annotation, and no imported one or exclusion does.
const SANDBOX: &str = "railyard.cni/sandbox";
/// The field manager under which an export writes past the fence.
pub const MANAGER: &str = "railyard-migrate";
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Railyard,
    Whereabouts,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Railyard {
            Self::Whereabouts
        } else {
            Self::Railyard
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// Whose objects are the truth. The other's ADDs are held.
    pub allocator: Side,
    /// Whether its own are held too, while its objects are copied.
    pub is_paused: bool,
}

impl State {
    fn allows(self, side: Side) -> bool {
        self.allocator == side && !self.is_paused
    }
}

impl Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match (self.allocator, self.is_paused) {
            (Side::Whereabouts, false) => "whereabouts allocates, and Railyard's ADDs are held",
            (Side::Whereabouts, true) => {
                "all ADDs are held until `railyard migrate import` has ended"
            }
            (Side::Railyard, false) => "Railyard allocates, and whereabouts' ADDs are held",
            (Side::Railyard, true) => "all ADDs are held until `railyard migrate export` has ended",
        })
    }
}

fn api(client: &Client, kind: &str) -> Api<DynamicObject> {
    Api::all_with(
        client.clone(),
        &ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1", kind)),
    )
}

/// None if no migration has begun.
pub async fn state(client: &Client) -> Result<Option<State>> {
    let policy = api(client, "ValidatingAdmissionPolicy").get_opt(NAME).await;
    policy
        .with_context(|| format!("cannot read the admission policy {NAME}"))?
        .as_ref()
        .map(state_in)
        .transpose()
}

fn state_in(policy: &DynamicObject) -> Result<State> {
    let text = |key| policy.annotations().get(key).map(String::as_str);
    let state = text(STATE)
        .filter(|_| text(FORMAT) == Some("1"))
        .and_then(|json| serde_json::from_str(json).ok());
    state.with_context(|| {
        format!("the admission policy {NAME} is of another release of Railyard: use that one")
    })
}

pub struct Fence<'a>(&'a LeaseClient);

impl<'a> Fence<'a> {
    pub fn of(lease_client: &'a LeaseClient) -> Self {
        Self(lease_client)
    }

    pub async fn state(&self) -> Result<Option<State>> {
        state(&self.0.client).await
    }

    /// Returns `settle` after the API server is seen to enforce the state.
    pub async fn set(&self, state: State, settle: Duration) -> Result<()> {
        let is_first = self.state().await?.is_none();
        let enforced = self.enforce(state).await;
        if enforced.is_err() && is_first {
            // Left in place, it would tell `railyard install` that a hold is in force.
            let removed = api(&self.0.client, "ValidatingAdmissionPolicy")
                .delete(NAME, &DeleteParams::default())
                .await;
            if let Err(error) = removed {
                log::warn!(
                    "nothing is held: if the admission policy {NAME} exists, delete it ({error})"
                );
            }
        }
        enforced?;
        log::info!("{state}");
        sleep(settle).await;
        Ok(())
    }

    async fn enforce(&self, state: State) -> Result<()> {
        let binding = json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "ValidatingAdmissionPolicyBinding",
            "metadata": {"name": NAME},
            "spec": {"policyName": NAME, "validationActions": ["Deny"]},
        });
        // The policy carries the state, so it comes last.
        for object in [binding, policy(state, self.0.namespace())] {
            let api = api(&self.0.client, object["kind"].as_str().unwrap_or_default());
            let applied = api
                .patch(
                    NAME,
                    &PatchParams::apply(MANAGER).force(),
                    &Patch::Apply(&object),
                )
                .await;
            applied.context("cannot write an admission policy: that needs Kubernetes 1.30, and an administrator")?;
        }
        let enforced = async {
            for side in [Side::Railyard, Side::Whereabouts] {
                while self.is_refused(side).await? == state.allows(side) {
                    sleep(Duration::from_millis(100)).await;
                }
            }
            anyhow::Ok(())
        };
        timeout(TIMEOUT, enforced).await.with_context(|| {
            format!("the API server does not enforce {NAME}: enable its admission plugin ValidatingAdmissionPolicy")
        })?
    }

    /// Tries one of the side's writes, as a dry run.
    async fn is_refused(&self, side: Side) -> Result<bool> {
        let (client, namespace) = (&self.0.client, self.0.namespace());
        let (resource, spec) = match side {
            Side::Railyard => (
                ApiResource::erase::<addresses::store::object::Object>(&()),
                json!({}),
            ),
            Side::Whereabouts => (
                whereabouts::resource(Kind::Reservation),
                json!({"podref": "railyard/probe", "containerid": "probe"}),
            ),
        };
        let mut probe = DynamicObject::new("railyard-probe", &resource).data(json!({"spec": spec}));
        probe
            .annotations_mut()
            .insert(SANDBOX.into(), String::new());
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
        match api
            .create(
                &PostParams {
                    dry_run: true,
                    field_manager: None,
                },
                &probe,
            )
            .await
        {
            Err(kube::Error::Api(status))
                if status.is_forbidden() && status.message.contains(NAME) =>
            {
                Ok(true)
            }
            tried => tried
                .map(|_| false)
                .with_context(|| format!("cannot try a write in namespace {namespace}")),
        }
    }
}

fn policy(state: State, namespace: &str) -> Value {
    let is_railyards_add = format!(
        "request.resource.resource == 'leases' && '{SANDBOX}' in object.metadata.?annotations.orValue({{}})"
    );
    // Whereabouts takes a failed write of a pool for success if it can then create the reservation: refuse both.
    let is_whereabouts_add = format!(
        "request.resource.resource != 'leases' && request.options.?fieldManager.orValue('') != '{MANAGER}' && \
         (request.resource.resource != 'ippools' || variables.after.exists(offset, \
         !(offset in variables.before) || variables.before[offset] != variables.after[offset]))"
    );
    let refuse = |condition: String, message: String| json!({"expression": format!("!({condition})"), "message": message, "reason": "Forbidden"});
    let mut validations = vec![match state.allows(Side::Railyard) {
        true => refuse(
            format!(
                "{is_railyards_add} && request.namespace != {}",
                json!(namespace)
            ),
            format!(
                "Railyard's Leases belong in namespace {namespace}: use the kubeconfig of `railyard install`"
            ),
        ),
        false => refuse(is_railyards_add, state.to_string()),
    }];
    validations.extend(
        (!state.allows(Side::Whereabouts)).then(|| refuse(is_whereabouts_add, state.to_string())),
    );
    let rule = |group: &str, resource: &str, operations: &[&str]| json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": operations});
    json!({
        "apiVersion": format!("{GROUP}/v1"),
        "kind": "ValidatingAdmissionPolicy",
        "metadata": {"name": NAME, "annotations": {FORMAT: "1", STATE: json!(state).to_string()}},
        "spec": {
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [
                rule("coordination.k8s.io", "leases", &["CREATE"]),
                rule(whereabouts::GROUP, Kind::Pool.plural(), &["CREATE", "UPDATE"]),
                rule(whereabouts::GROUP, Kind::Reservation.plural(), &["CREATE"]),
            ]},
            "variables": [
                {"name": "before", "expression": "oldObject == null ? {} : oldObject.?spec.?allocations.orValue({})"},
                {"name": "after", "expression": "object.?spec.?allocations.orValue({})"},
            ],
            "validations": validations,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_format_is_read_and_a_later_one_is_refused() {
        let read = |format: &str| {
            let state = r#"{"allocator":"whereabouts","isPaused":true}"#;
            let annotations =
                json!({"railyard.cni/format": format, "railyard.cni/migration": state});
            state_in(
                &serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap(),
            )
        };
        assert_eq!(
            read("1").unwrap(),
            State {
                allocator: Side::Whereabouts,
                is_paused: true
            }
        );
        assert!(
            read("2")
                .unwrap_err()
                .to_string()
                .contains("another release")
        );
    }
}
