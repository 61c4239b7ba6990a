//! Which IPAM may allocate, as an admission policy that the API server enforces.
//!
//! Each allocation is a write, so refusing writes holds ADDs on every node at once and costs the others no request.
//! Freeing is never refused.

use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::{
    MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec,
    ValidatingAdmissionPolicySpec, Validation, Variable,
};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams,
};
use kube::{Api, Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::whereabouts::{self, ObjectKind};
use crate::cluster::leases::LeaseClient;

const NAME: &str = "railyard-migration";
const STATE: &str = "railyard.cni/migration";
const FORMAT: &str = "railyard.cni/format";
/// Every Lease that an ADD makes has this annotation, and no imported Lease or exclusion does.
const SANDBOX: &str = "railyard.cni/sandbox";
/// The field manager of an export, whose writes the policy admits.
pub const MANAGER: &str = "railyard-migrate";
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum IpamKind {
    Railyard,
    Whereabouts,
}

impl IpamKind {
    pub fn other(self) -> Self {
        match self {
            Self::Railyard => Self::Whereabouts,
            Self::Whereabouts => Self::Railyard,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigrationState {
    /// The IPAM whose objects are the truth. The other IPAM's ADDs are held.
    pub allocator: IpamKind,
    /// Whether the allocator's ADDs are held too, while its objects are copied.
    pub is_paused: bool,
}

impl MigrationState {
    fn allows(self, ipam: IpamKind) -> bool {
        self.allocator == ipam && !self.is_paused
    }
}

impl Display for MigrationState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match (self.allocator, self.is_paused) {
            (IpamKind::Whereabouts, false) => "whereabouts allocates, and Railyard's ADDs are held",
            (IpamKind::Whereabouts, true) => {
                "all ADDs are held until `railyard migrate import` has ended"
            }
            (IpamKind::Railyard, false) => "Railyard allocates, and whereabouts' ADDs are held",
            (IpamKind::Railyard, true) => {
                "all ADDs are held until `railyard migrate export` has ended"
            }
        })
    }
}

/// None if no migration has begun.
pub async fn read_state(client: &Client) -> Result<Option<MigrationState>> {
    let policy = Api::all(client.clone()).get_opt(NAME).await;
    let policy = policy.with_context(|| format!("cannot read the admission policy {NAME}"))?;
    policy.as_ref().map(state_in).transpose()
}

fn state_in(policy: &ValidatingAdmissionPolicy) -> Result<MigrationState> {
    let text = |key| policy.annotations().get(key).map(String::as_str);
    let state = text(STATE)
        .filter(|_| text(FORMAT) == Some("1"))
        .and_then(|json| serde_json::from_str(json).ok());
    state.with_context(|| {
        format!("the admission policy {NAME} is of another release of Railyard: use that one")
    })
}

/// Writes the policy, and returns `settle` after the API server is seen to enforce it.
pub async fn set(
    lease_client: &LeaseClient,
    state: MigrationState,
    settle: Duration,
) -> Result<()> {
    let is_first = read_state(&lease_client.client).await?.is_none();
    let enforced = enforce(lease_client, state).await;
    if enforced.is_err() && is_first {
        // Left in place, the policy would tell `railyard install` that a hold is in force.
        let policies = Api::<ValidatingAdmissionPolicy>::all(lease_client.client.clone());
        if let Err(error) = policies.delete(NAME, &DeleteParams::default()).await {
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

async fn enforce(lease_client: &LeaseClient, state: MigrationState) -> Result<()> {
    let written = async {
        let client = &lease_client.client;
        let parameters = PatchParams::apply(MANAGER).force();
        Api::<ValidatingAdmissionPolicyBinding>::all(client.clone())
            .patch(NAME, &parameters, &Patch::Apply(binding()))
            .await?;
        // The policy carries the state, so the policy comes last.
        let policy = policy(state, lease_client.namespace());
        Api::<ValidatingAdmissionPolicy>::all(client.clone())
            .patch(NAME, &parameters, &Patch::Apply(policy))
            .await
    };
    written.await.context(
        "cannot write an admission policy: that needs Kubernetes 1.30, and an administrator",
    )?;
    let enforced = async {
        for ipam in [IpamKind::Railyard, IpamKind::Whereabouts] {
            while is_refused(lease_client, ipam).await? == state.allows(ipam) {
                sleep(Duration::from_millis(100)).await;
            }
        }
        anyhow::Ok(())
    };
    let failure = format!(
        "the API server does not enforce {NAME}: enable its admission plugin ValidatingAdmissionPolicy"
    );
    timeout(TIMEOUT, enforced).await.context(failure)?
}

/// Tries one of the IPAM's writes, as a dry run.
async fn is_refused(lease_client: &LeaseClient, ipam: IpamKind) -> Result<bool> {
    let namespace = lease_client.namespace();
    let (resource, spec) = match ipam {
        IpamKind::Railyard => (
            ApiResource::erase::<addresses::store::object::Object>(&()),
            json!({}),
        ),
        IpamKind::Whereabouts => (
            ObjectKind::IpReservation.resource(),
            json!({"podref": "railyard/probe", "containerid": "probe"}),
        ),
    };
    let mut probe = DynamicObject::new("railyard-probe", &resource).data(json!({"spec": spec}));
    probe
        .annotations_mut()
        .insert(SANDBOX.into(), String::new());
    let api =
        Api::<DynamicObject>::namespaced_with(lease_client.client.clone(), namespace, &resource);
    let dry_run = PostParams {
        dry_run: true,
        field_manager: None,
    };
    match api.create(&dry_run, &probe).await {
        Err(kube::Error::Api(status)) if status.is_forbidden() && status.message.contains(NAME) => {
            Ok(true)
        }
        tried => tried
            .map(|_| false)
            .with_context(|| format!("cannot try a write in namespace {namespace}")),
    }
}

fn binding() -> ValidatingAdmissionPolicyBinding {
    ValidatingAdmissionPolicyBinding {
        metadata: ObjectMeta {
            name: Some(NAME.into()),
            ..ObjectMeta::default()
        },
        spec: Some(ValidatingAdmissionPolicyBindingSpec {
            policy_name: Some(NAME.into()),
            validation_actions: Some(vec!["Deny".into()]),
            ..ValidatingAdmissionPolicyBindingSpec::default()
        }),
    }
}

fn policy(state: MigrationState, namespace: &str) -> ValidatingAdmissionPolicy {
    let rule = |group: &str, resource: &str, operations: &[&str]| NamedRuleWithOperations {
        api_groups: Some(vec![group.into()]),
        api_versions: Some(vec!["*".into()]),
        resources: Some(vec![resource.into()]),
        operations: Some(operations.iter().map(ToString::to_string).collect()),
        ..NamedRuleWithOperations::default()
    };
    let variable = |name: &str, expression: &str| Variable {
        name: name.into(),
        expression: expression.into(),
    };
    let annotations = [
        (FORMAT.into(), "1".into()),
        (STATE.into(), json!(state).to_string()),
    ];
    let spec = ValidatingAdmissionPolicySpec {
        failure_policy: Some("Fail".into()),
        match_constraints: Some(MatchResources {
            resource_rules: Some(vec![
                rule("coordination.k8s.io", "leases", &["CREATE"]),
                rule(
                    whereabouts::GROUP,
                    ObjectKind::IpPool.plural(),
                    &["CREATE", "UPDATE"],
                ),
                rule(
                    whereabouts::GROUP,
                    ObjectKind::IpReservation.plural(),
                    &["CREATE"],
                ),
            ]),
            ..MatchResources::default()
        }),
        variables: Some(vec![
            variable(
                "before",
                "oldObject == null ? {} : oldObject.?spec.?allocations.orValue({})",
            ),
            variable("after", "object.?spec.?allocations.orValue({})"),
        ]),
        validations: Some(validations(state, namespace)),
        ..ValidatingAdmissionPolicySpec::default()
    };
    ValidatingAdmissionPolicy {
        metadata: ObjectMeta {
            name: Some(NAME.into()),
            annotations: Some(annotations.into()),
            ..ObjectMeta::default()
        },
        spec: Some(spec),
        status: None,
    }
}

fn validations(state: MigrationState, namespace: &str) -> Vec<Validation> {
    let is_railyards_add = format!(
        "request.resource.resource == 'leases' && '{SANDBOX}' in object.metadata.?annotations.orValue({{}})"
    );
    // Whereabouts takes a failed write of a pool for success if it can then create the reservation: refuse both.
    let is_whereabouts_add = format!(
        "request.resource.resource != 'leases' && request.options.?fieldManager.orValue('') != '{MANAGER}' && \
         (request.resource.resource != 'ippools' || variables.after.exists(offset, \
         !(offset in variables.before) || variables.before[offset] != variables.after[offset]))"
    );
    let refuse = |condition: String, message: String| Validation {
        expression: format!("!({condition})"),
        message: Some(message),
        reason: Some("Forbidden".into()),
        message_expression: None,
    };
    let mut validations = Vec::new();
    if state.allows(IpamKind::Railyard) {
        validations.push(refuse(
            format!("{is_railyards_add} && request.namespace != {}", json!(namespace)),
            format!(
                "Railyard's Leases belong in namespace {namespace}: use the kubeconfig of `railyard install`"
            ),
        ));
    } else {
        validations.push(refuse(is_railyards_add, state.to_string()));
    }
    if !state.allows(IpamKind::Whereabouts) {
        validations.push(refuse(is_whereabouts_add, state.to_string()));
    }
    validations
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
            MigrationState {
                allocator: IpamKind::Whereabouts,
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
