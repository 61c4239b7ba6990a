//! "Token expires": the plugins' credential is short-lived, and is rotated under them.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use kube::api::DeleteParams;
use serde_json::{Value, json};
use support::operator::{Deployment, PLUGIN_KUBECONFIG};
use support::{Invocation, Pod, lab, sh, try_sh, wait_until};

use crate::network;

fn installed_token() -> String {
    let kubeconfig: Value = serde_json::from_slice(&fs::read(PLUGIN_KUBECONFIG).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["token"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn is_accepted(token: &str) -> bool {
    try_sh(&format!(
        "kubectl --kubeconfig {PLUGIN_KUBECONFIG} --token {token} auth whoami"
    ))
    .is_ok()
}

fn ipam(deployment: &Deployment, pod: &Pod) -> Invocation {
    deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(pod)
}

/// The API server issues no token for under ten minutes, so this signs one with the lab's own key. The server allows
/// a minute's leeway past `exp`, so the token dies `seconds` from now.
fn install_token_that_dies_in(seconds: u64, deployment: &Deployment) -> String {
    let namespace = &deployment.cluster.namespace;
    let uid = deployment
        .cluster
        .block_on(deployment.accounts().get("railyard-plugins"))
        .unwrap()
        .metadata
        .uid;
    let expiry = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + seconds - 60;
    let claims = json!({
        "iss": "lab", "aud": ["lab"], "iat": expiry - 600, "exp": expiry,
        "sub": format!("system:serviceaccount:{namespace}:railyard-plugins"),
        "kubernetes.io": {"namespace": namespace, "serviceaccount": {"name": "railyard-plugins", "uid": uid}}
    });
    let key =
        Path::new(&lab::require("KUBECONFIG", "the lab's control plane")).with_file_name("sa.key");
    let token = sh(&format!(
        r#"encode() {{ basenc --base64url -w0 | tr -d =; }}
        signed=$(printf '{{"alg":"RS256"}}' | encode).$(printf '{claims}' | encode)
        echo "$signed.$(printf %s "$signed" | openssl dgst -sha256 -sign {} | encode)""#,
        key.display()
    ));
    fs::write(
        PLUGIN_KUBECONFIG,
        fs::read_to_string(PLUGIN_KUBECONFIG)
            .unwrap()
            .replace(&installed_token(), &token),
    )
    .unwrap();
    token
}

#[test]
fn add_and_del_work_past_the_first_tokens_expiry_with_no_restart() {
    let (deployment, first, second) = (Deployment::installed(), Pod::create(), Pod::create());
    let agent = deployment.start_agent("--token-lifetime 10m");
    agent.wait_until_ready();
    let short = install_token_that_dies_in(15, &deployment);
    assert!(is_accepted(&short));
    ipam(&deployment, &first).add().ok();

    wait_until("the first token has expired", || !is_accepted(&short));
    ipam(&deployment, &second).add().ok();
    ipam(&deployment, &first).del().ok();
    assert_eq!(
        deployment.cluster.holders(),
        [format!("default/{}/net1", second.name)]
    );
    let left = agent
        .metric("railyard_credential_expiry_timestamp_seconds")
        .unwrap()
        - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!((400.0..=600.0).contains(&left), "{left}");
    assert!(!agent.log().contains(&installed_token()));
}

#[test]
fn a_dead_token_is_named_and_its_lease_is_freed_once_the_credential_works() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    ipam(&deployment, &pod).add().ok();
    install_token_that_dies_in(0, &deployment);
    wait_until("the token has expired", || !is_accepted(&installed_token()));
    ipam(&deployment, &pod)
        .del()
        .refused(11, &[PLUGIN_KUBECONFIG, "renew the credential"]);
    assert_eq!(deployment.cluster.holders().len(), 1);

    let _agent = deployment.start_agent("");
    wait_until("the agent has freed the Lease", || {
        deployment.cluster.holders().is_empty()
    });
}

#[test]
fn a_token_that_died_with_its_account_is_replaced_before_its_date() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    let agent = deployment.start_agent("");
    agent.wait_until_ready();
    let old = installed_token();
    deployment
        .cluster
        .block_on(
            deployment
                .accounts()
                .delete("railyard-plugins", &DeleteParams::default()),
        )
        .unwrap();
    wait_until("the token has died", || !is_accepted(&old));
    ipam(&deployment, &pod)
        .add()
        .refused(11, &[PLUGIN_KUBECONFIG]);
    wait_until("the agent says why it is not ready", || {
        agent
            .get("/readyz")
            .1
            .contains("credential: cannot get a token")
    });
    assert_eq!(
        (agent.get("/readyz").0, agent.get("/healthz").0),
        (503, 200)
    );

    deployment.apply_manifest();
    agent.wait_until_ready();
    assert_ne!(installed_token(), old);
    ipam(&deployment, &pod).add().ok();
}

#[test]
fn pods_start_after_the_agent_and_its_account_are_gone() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    deployment.start_agent("").wait_until_ready();
    deployment
        .cluster
        .block_on(
            deployment
                .accounts()
                .delete("railyard-agent", &DeleteParams::default()),
        )
        .unwrap();
    ipam(&deployment, &pod).add().ok();
}
