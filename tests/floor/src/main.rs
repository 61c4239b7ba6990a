//! The floor: start, read `KUBECONFIG`, and create or delete one empty Lease on a new connection.
//!
//! The program is called as a plugin is, and shares no code with ours. `CNI_CONTAINERID` names the Lease. Beside `ADD` and
//! `DEL`, `CNI_COMMAND` may name an experiment in going below the floor. With `X25519` set it uses the plugin's key
//! exchange, and not its library's default.
#![allow(clippy::print_stdout, reason = "an experiment prints its times")]

use std::env;
use std::time::Instant;

use anyhow::{Result, bail};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::client::{Body, ConfigExt};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{self, kx_group};
use serde_json::json;
use tower::{BoxError, ServiceBuilder};

/// Makes clients that have a connection each, and share their TLS sessions.
fn clients(config: &Config) -> Result<impl Fn() -> Result<Api<Lease>>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let tls = config.rustls_https_connector_with_connector(tcp)?;
    Ok(move || {
        let http = legacy::Client::builder(TokioExecutor::new()).build::<_, Body>(tls.clone());
        let layers = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?);
        let service = layers.map_err(BoxError::from).service(http);
        Ok(Api::default_namespaced(Client::new(
            service,
            &config.default_namespace,
        )))
    })
}

/// Returns the milliseconds that it took.
async fn create(leases: &Api<Lease>, name: String) -> Result<f64> {
    let lease = Lease {
        metadata: ObjectMeta {
            name: Some(name),
            ..ObjectMeta::default()
        },
        spec: None,
    };
    let start = Instant::now();
    leases.create(&PostParams::default(), &lease).await?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if env::var_os("X25519").is_some() {
        _ = CryptoProvider {
            kx_groups: vec![kx_group::X25519],
            ..aws_lc_rs::default_provider()
        }
        .install_default();
    }
    let config = Config::from_kubeconfig(&KubeConfigOptions::default()).await?;
    let (name, client) = (env::var("CNI_CONTAINERID")?, clients(&config)?);
    let (leases, named) = (client()?, |part| format!("{name}-{part}"));
    match env::var("CNI_COMMAND")?.as_str() {
        "ADD" => _ = create(&leases, name).await?,
        "DEL" => _ = leases.delete(&name, &DeleteParams::default()).await?,
        "TWO_IN_TURN" => {
            _ = (
                create(&leases, named(1)).await?,
                create(&leases, named(2)).await?,
            )
        }
        "TWO_AT_ONCE" => {
            let second = client()?;
            tokio::try_join!(create(&leases, named(1)), create(&second, named(2)))?;
        }
        "HANDSHAKES" => {
            let first = create(&leases, named(1)).await?;
            let open = create(&leases, named(2)).await?;
            let resumed = create(&client()?, named(3)).await?;
            let full = create(&clients(&config)?()?, named(4)).await?;
            println!(
                "{}",
                json!({"first": first, "open": open, "resumed": resumed, "full": full})
            );
        }
        other => {
            bail!("CNI_COMMAND is {other:?}: use ADD, DEL, TWO_IN_TURN, TWO_AT_ONCE or HANDSHAKES")
        }
    }
    Ok(())
}
