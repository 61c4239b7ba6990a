//! The plugins' kubeconfig.
//!
//! The token is issued for the plugins' own service account and bound to no pod. The agent's own token would die with
//! the agent's pod, and no pod could start during an upgrade. Where the cluster confines each node to its own Leases, the
//! token is bound to the Node, which is how the API server knows whose requests these are.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicy;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, Client, Config};
use pem::Pem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::client_from_config;
use crate::cluster;
use crate::host::files::{Content, Step, read_json};

/// The service account that the chart makes for the plugins.
pub const PLUGINS_ACCOUNT: &str = "railyard-plugins";
/// The chart's admission policy that confines each node to its own Leases.
const CONFINEMENT: &str = "railyard-leases";
/// The shortest life that the API server gives a token.
const MIN_LIFETIME: Duration = Duration::from_secs(600);

/// Whose token the plugins get, and for how long.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The plugins' service account
    #[arg(long, default_value = PLUGINS_ACCOUNT, value_name = "NAME")]
    service_account: String,
    /// How long the plugins' token lasts. The agent renews the token after a third of this time
    #[arg(long, default_value = "48h", value_name = "DURATION", value_parser = parse_lifetime)]
    token_lifetime: Duration,
}

fn parse_lifetime(text: &str) -> Result<Duration> {
    let lifetime = humantime::parse_duration(text)?;
    ensure!(
        lifetime >= MIN_LIFETIME,
        "use at least 10m, the API server's minimum"
    );
    Ok(lifetime)
}

/// Makes kubeconfigs for the plugins, with the caller's own credential.
pub struct Issuer {
    client: Client,
    node: String,
    config: Config,
    namespace: String,
    options: Options,
}

impl Issuer {
    pub async fn new(cluster: &cluster::Options, options: &Options, node: &str) -> Result<Self> {
        let config = cluster.config().await?;
        let namespace = cluster.namespace.clone();

        Ok(Self {
            client: client_from_config(config.clone())?,
            node: node.into(),
            config,
            namespace,
            options: options.clone(),
        })
    }

    /// A kubeconfig with a new token. If `params` asks for a dry run, the token is empty.
    pub async fn kubeconfig(&self, params: &PostParams) -> Result<Vec<u8>> {
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "railyard",
            "contexts": [{
                "name": "railyard",
                "context": {"cluster": "railyard", "user": "railyard", "namespace": self.namespace},
            }],
            "clusters": [{"name": "railyard", "cluster": self.server()?}],
            "users": [{"name": "railyard", "user": {"token": self.token(params).await?}}],
        });
        Ok(serde_json::to_vec_pretty(&kubeconfig)?)
    }

    /// Replaces the kubeconfig at `path`.
    pub async fn renew(&self, path: &Path) -> Result<()> {
        let kubeconfig = self.kubeconfig(&PostParams::default()).await?;
        Step::plan(path.into(), Content::Private(kubeconfig)).apply()
    }

    /// Whether the kubeconfig at `path` leads to this server, with a token in the first third of its life.
    pub fn is_fresh(&self, path: &Path) -> Result<bool> {
        let Some(kubeconfig) = read_json(path) else {
            return Ok(false);
        };
        let is_young = Validity::from_kubeconfig(&kubeconfig)
            .is_some_and(|validity| SystemTime::now() < validity.renewal());
        Ok(is_young && kubeconfig["clusters"][0]["cluster"] == self.server()?)
    }

    /// The authority is read afresh, since the kubelet replaces a pod's copy when the cluster's is rotated.
    fn server(&self) -> Result<Value> {
        let authority = match &self.config.root_cert_file {
            Some(path) => {
                fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?
            }
            None => {
                let certificates = self.config.root_cert.iter().flatten();
                let pems = certificates.map(|der| Pem::new("CERTIFICATE", der.clone()));
                pem::encode_many(&Vec::from_iter(pems))
            }
        };
        let mut server =
            json!({"server": self.config.cluster_url.to_string().trim_end_matches('/')});
        if !authority.is_empty() {
            server["certificate-authority-data"] = BASE64_STANDARD.encode(authority).into();
        }
        if let Some(name) = &self.config.tls_server_name {
            server["tls-server-name"] = name.as_str().into();
        }
        Ok(server)
    }

    /// None unless the cluster confines nodes: a bound token dies with its Node, and Kubernetes 1.30 issues none.
    async fn node_to_bind(&self) -> Result<Option<BoundObjectReference>> {
        if self.options.service_account != PLUGINS_ACCOUNT {
            return Ok(None);
        }
        let policies = Api::<ValidatingAdmissionPolicy>::all(self.client.clone());
        let policy = policies.get_metadata_opt(CONFINEMENT).await.with_context(|| {
            format!(
                "cannot get a token from {}, since the admission policy {CONFINEMENT} cannot be read (apply this \
                 release's chart; for the file store pass --no-cluster)",
                self.config.cluster_url
            )
        })?;
        Ok(policy.map(|_| BoundObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(self.node.clone()),
            uid: None,
        }))
    }

    async fn token(&self, params: &PostParams) -> Result<String> {
        let account = &self.options.service_account;
        let mut request = TokenRequest::default();
        request.spec.expiration_seconds = Some(self.options.token_lifetime.as_secs().try_into()?);
        request.spec.bound_object_ref = self.node_to_bind().await?;
        let remedy = || {
            format!(
                "cannot get a token for the service account {}/{account} from {} (the Helm chart \
                 makes the account; for the file store pass --no-cluster)",
                self.namespace, self.config.cluster_url
            )
        };
        let reply = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace)
            .create_token_request(account, params, &request)
            .await
            .with_context(remedy)?;
        Ok(reply
            .status
            .context("the API server's reply holds no token")?
            .token)
    }
}

/// When a token was issued and when it expires, according to the token.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Validity {
    #[serde(rename = "iat")]
    issued: u32,
    #[serde(rename = "exp")]
    expires: u32,
}

impl Validity {
    fn from_kubeconfig(kubeconfig: &Value) -> Option<Self> {
        Self::from_token(kubeconfig["users"][0]["user"]["token"].as_str()?)
    }

    /// None for a token that is no JWT, or that never expires.
    pub fn from_token(token: &str) -> Option<Self> {
        serde_json::from_slice(
            &BASE64_URL_SAFE_NO_PAD
                .decode(token.split('.').nth(1)?)
                .ok()?,
        )
        .ok()
    }

    /// The validity of the token in a kubeconfig that [`Issuer`] wrote.
    pub fn from_file(path: &Path) -> Option<Self> {
        Self::from_kubeconfig(&read_json(path)?)
    }

    pub fn expiry(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.expires.into())
    }

    /// When the agent replaces the token.
    pub fn renewal(self) -> SystemTime {
        self.expiry() - Duration::from_secs(self.expires.saturating_sub(self.issued).into()) * 2 / 3
    }
}
