//! Keeping the plugins' kubeconfig fresh. While all is well a pass only reads that file.

use std::time::SystemTime;

use anyhow::Result;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::agent::Agent;
use crate::cluster::credential::{Issuer, Validity};
use crate::cluster::runner::Duty;

pub struct Renewal {
    issuer: Issuer,
    expiry: Gauge,
}

impl Renewal {
    pub fn new(issuer: Issuer, metrics: &mut Registry) -> Self {
        let expiry = Gauge::default();
        metrics.register(
            "credential_expiry_timestamp_seconds",
            "When the plugins' token expires",
            expiry.clone(),
        );
        Self { issuer, expiry }
    }
}

impl Duty for Renewal {
    const NAME: &str = "credential";

    async fn pass(&mut self, agent: &Agent) -> Result<()> {
        let path = agent.node.plugin_kubeconfig();
        // A token also dies early, with its service account or the cluster's signing key.
        let is_due = agent.is_credential_suspect.get() || !self.issuer.is_fresh(&path)?;
        let renewed = if is_due {
            self.issuer.renew(&path).await
        } else {
            Ok(())
        };
        if is_due && renewed.is_ok() {
            agent.is_credential_suspect.set(false);
            log::info!("renewed {}", path.display());
        }
        let expiry = Validity::at(&path)
            .and_then(|token| token.expiry().duration_since(SystemTime::UNIX_EPOCH).ok());
        self.expiry
            .set(expiry.unwrap_or_default().as_secs().try_into()?);
        renewed
    }
}
