//! One API server: its kubeconfig, its connection, and what each kind of failure means for a write.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::header::{HeaderValue, RETRY_AFTER, USER_AGENT};
use http::{Request, StatusCode, Uri};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use kube::client::{AuthError, Body, ConfigExt};
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::core::Status;
use kube::{Client, Config};
use model::{ErrorKind, WithKind};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, kx_group};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tower::{BoxError, ServiceBuilder};

use super::{Answer, Fault, use_built_in_name_services};

/// Where whereabouts keeps its objects when the kubeconfig names no namespace.
const DEFAULT_NAMESPACE: &str = "kube-system";
const AGENT: &str = concat!("railyard/", env!("CARGO_PKG_VERSION"));

/// An API server and a namespace on it. Clones share the connection.
#[derive(Clone)]
pub struct ApiServer {
    kubeconfig: PathBuf,
    connection: Arc<OnceCell<Connection>>,
}

struct Connection {
    client: Client,
    url: Uri,
}

/// A definite reply of the server: an object, or the reason why there is none.
pub(crate) type ServerReply<T> = Result<T, Box<Status>>;

impl ApiServer {
    /// The server and namespace of a kubeconfig, which is read at the first request. The environment has no say.
    pub fn from_kubeconfig(path: &Path) -> Self {
        Self {
            kubeconfig: path.to_owned(),
            connection: Arc::default(),
        }
    }

    /// The server and default namespace of a client that does not retry requests. `url` and `kubeconfig` are for messages.
    pub fn from_client(client: Client, url: Uri, kubeconfig: &Path) -> Self {
        Self {
            kubeconfig: kubeconfig.to_owned(),
            connection: Arc::new(Connection { client, url }.into()),
        }
    }

    async fn client(&self) -> Result<&Client> {
        let connection = self
            .connection
            .get_or_try_init(|| connect(&self.kubeconfig))
            .await;
        connection
            .map(|connection| &connection.client)
            .with_context(|| format!("ipam.kubernetes.kubeconfig is {:?}", self.kubeconfig))
            .with_kind(ErrorKind::InvalidConfig)
    }

    pub(crate) async fn namespace(&self) -> Result<&str> {
        Ok(self.client().await?.default_namespace())
    }

    /// Sends one request, once.
    pub(crate) async fn send<T: DeserializeOwned>(
        &self,
        request: Result<Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Answer<ServerReply<T>> {
        let mut request = request.context("cannot make a request")?;
        request
            .headers_mut()
            .insert(USER_AGENT, HeaderValue::from_static(AGENT));
        log::debug!("{} {}", request.method(), request.uri());
        let response = self
            .client()
            .await?
            .send(request.map(Body::from))
            .await
            .map_err(transport_fault)?;
        let (head, body) = response.into_parts();
        let body = body.collect_bytes().await.map_err(transport_fault)?;
        if head.status.is_success() {
            let unreadable = |error| Fault::Unclear(format!("its answer is unreadable ({error})"));
            return serde_json::from_slice(&body).map(Ok).map_err(unreadable);
        }
        let status = serde_json::from_slice::<Box<Status>>(&body)
            .ok()
            .filter(|status| !status.reason.is_empty());
        let detail = status
            .as_ref()
            .map(|status| format!(" ({})", status.message))
            .unwrap_or_default();
        let why = format!("it answered {}{detail}", head.status);
        let denied = |kind: ErrorKind, remedy| {
            Err(kind
                .error(format_args!("{self}: {why}: {remedy}, then try again"))
                .into())
        };
        match (head.status, status) {
            (StatusCode::UNAUTHORIZED, _) => denied(
                ErrorKind::Unauthorized,
                "renew the credential in that kubeconfig",
            ),
            // Only the text tells the chart's confinement, a migration's policy and a missing right apart.
            (StatusCode::FORBIDDEN, _) if why.contains("Policy 'railyard-leases'") => denied(
                ErrorKind::Unauthorized,
                "make the node's name in Leases that of its Node",
            ),
            (StatusCode::FORBIDDEN, _) if why.contains("AdmissionPolicy") => {
                denied(ErrorKind::TryLater, "wait for that policy to allow it")
            }
            (StatusCode::FORBIDDEN, _) => denied(
                ErrorKind::Unauthorized,
                "grant that right to the kubeconfig's user",
            ),
            (StatusCode::TOO_MANY_REQUESTS, _) => {
                let seconds = head
                    .headers
                    .get(RETRY_AFTER)
                    .and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
                Err(Fault::NotDone {
                    why,
                    retry_after: Duration::from_secs(seconds.unwrap_or(1).into()),
                    kind: ErrorKind::Throttled,
                })
            }
            (code, Some(status)) if code.is_client_error() => Ok(Err(status)),
            // A 404 or 409 without a reason comes from a proxy, and says nothing about a Lease.
            _ => Err(Fault::Unclear(why)),
        }
    }

    /// The fault for a reason that the caller has no use for.
    pub(crate) fn unexpected(&self, status: &Status, remedy: &str) -> Fault {
        ErrorKind::InvalidConfig
            .error(format_args!(
                "{self} refused a request ({}): {remedy}",
                status.message
            ))
            .into()
    }
}

impl Display for ApiServer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the API server")?;
        if let Some(Connection { url, .. }) = self.connection.get() {
            write!(formatter, " at {}", url.host().unwrap_or_default())?;
            if let Some(port) = url.port() {
                write!(formatter, ":{port}")?;
            }
        }
        write!(formatter, " (kubeconfig {})", self.kubeconfig.display())
    }
}

fn transport_fault(error: kube::Error) -> Fault {
    // The cause may quote what a credential helper printed.
    if matches!(&error, kube::Error::Service(cause) if cause.is::<AuthError>()) {
        return Fault::not_done(
            "the kubeconfig's user gave no new credential (run its command to see why)".into(),
        );
    }
    let was_never_sent = matches!(&error, kube::Error::Service(cause)
        if cause.downcast_ref::<legacy::Error>().is_some_and(legacy::Error::is_connect));
    let cause = anyhow::Error::new(error).root_cause().to_string();
    if was_never_sent {
        Fault::not_done(format!("cannot connect ({cause})"))
    } else {
        Fault::Unclear(cause)
    }
}

/// kube's own client would resend writes, heed `HTTPS_PROXY`, and lose 42 ms a call to Nagle's algorithm.
async fn connect(kubeconfig: &Path) -> Result<Connection> {
    use_built_in_name_services();
    let mut config =
        Config::from_custom_kubeconfig(read(kubeconfig)?, &KubeConfigOptions::default())
            .await
            .map_err(|error| anyhow!("{error}: correct that file"))?;
    clean_token(&mut config.auth_info)?;
    prefer_x25519();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let tls = config
        .rustls_https_connector_with_connector(tcp)
        .context("correct its certificates")?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        // The cause may quote what a credential helper printed.
        .option_layer(
            config
                .auth_layer()
                .map_err(|_| anyhow!("its user gives no credential: correct that file"))?,
        )
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).build::<_, Body>(tls));
    Ok(Connection {
        client: Client::new(service, config.default_namespace),
        url: config.cluster_url,
    })
}

/// The first group is computed at every call, and X25519 is the cheapest that every API server takes.
fn prefer_x25519() {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    // The call fails only if an earlier connection of this process has installed the provider.
    _ = CryptoProvider {
        kx_groups,
        ..aws_lc_rs::default_provider()
    }
    .install_default();
}

/// The namespace in which a kubeconfig's Leases are kept; none if the file is not a kubeconfig.
pub(crate) fn namespace_of(path: &Path) -> Option<String> {
    let kubeconfig = read(path).ok()?;
    kubeconfig
        .contexts
        .into_iter()
        .find(|named| Some(&named.name) == kubeconfig.current_context.as_ref())?
        .context?
        .namespace
}

fn read(path: &Path) -> Result<Kubeconfig> {
    const REMEDY: &str =
        "put a kubeconfig there or name another, or for one machine set \"datastore\": \"file\"";
    ensure!(path.is_file(), "there is no such file: {REMEDY}");
    let mut kubeconfig = match Kubeconfig::read_from(path) {
        Ok(kubeconfig) => kubeconfig,
        Err(KubeconfigError::ReadConfig(error, _)) => {
            bail!("it cannot be read ({error}): {REMEDY}")
        }
        // The parser's message quotes the file, token and all.
        Err(_) => bail!(
            "it is not a kubeconfig: `kubectl config view --kubeconfig FILE` shows where it is wrong"
        ),
    };
    for named in &mut kubeconfig.contexts {
        if let Some(context) = &mut named.context
            && context.namespace.as_ref().is_none_or(String::is_empty)
        {
            context.namespace = Some(DEFAULT_NAMESPACE.into());
        }
    }
    // No proxy is ever used. Naming a proxy keeps kube from parsing the environment's.
    for named in &mut kubeconfig.clusters {
        if let Some(cluster) = &mut named.cluster {
            cluster.proxy_url = Some("unused".into());
        }
    }
    Ok(kubeconfig)
}

/// Trims the token, because kube refuses a trailing newline or panics.
pub fn clean_token(user: &mut AuthInfo) -> Result<()> {
    let token = match (&user.token, &user.token_file) {
        (Some(token), _) => token.expose_secret().to_owned(),
        (None, Some(file)) => {
            fs::read_to_string(file).with_context(|| format!("cannot read its tokenFile {file}"))?
        }
        (None, None) => return Ok(()),
    };
    ensure!(
        token.trim().bytes().all(|byte| byte.is_ascii_graphic()),
        "its token is not one word: correct that file"
    );
    user.token = Some(token.trim().into());
    Ok(())
}
