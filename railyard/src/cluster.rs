//! Reaching the API server, as kubectl does.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the minute between the bookmarks of a quiet watch.
const READ_TIMEOUT: Duration = Duration::from_secs(90);

/// Which cluster, and where its Leases are.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The kubeconfig [default: $KUBECONFIG, ~/.kube/config, or in a pod its service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace that holds the Leases
    #[arg(short, long, global = true, default_value = "railyard")]
    pub namespace: String,
}

impl Options {
    /// Reads the server's address and the credential. It sends nothing.
    pub async fn config(&self) -> Result<Config> {
        let mut config = self.load().await.context("no cluster to talk to: set KUBECONFIG, or pass --kubeconfig")?;
        (config.connect_timeout, config.read_timeout) = (Some(CONNECT_TIMEOUT), Some(READ_TIMEOUT));
        // A resent create can meet its own Lease and take it for another's.
        config.default_retry = false;
        Ok(config)
    }

    pub async fn client(&self) -> Result<Client> {
        Ok(Client::try_from(self.config().await?)?)
    }

    async fn load(&self) -> Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Ok(match (&self.kubeconfig, &self.context) {
            (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await?,
        })
    }
}
