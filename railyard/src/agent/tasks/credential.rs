//! Keeping the plugins' kubeconfig fresh. While all is well a run only reads that file.

use std::time::SystemTime;

use anyhow::Result;

use crate::agent::context::Agent;
use crate::cluster::credential::Validity;
use crate::cluster::runner::Task;

pub struct CredentialRenewal;

impl Task<Agent> for CredentialRenewal {
    const NAME: &str = "credential";

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        let path = agent.node.plugin_kubeconfig();
        // A token also dies early, with its service account or the cluster's signing key.
        let is_trusted = *agent.shared.is_credential_trusted.borrow();
        let mut renewed = Ok(());
        if !is_trusted || !agent.issuer.is_fresh(&path)? {
            renewed = agent.issuer.renew(&path).await.inspect(|()| {
                agent.shared.is_credential_trusted.send_replace(true);
                log::info!("renewed {}", path.display());
            });
        }
        let expiry = Validity::from_file(&path)
            .and_then(|token| token.expiry().duration_since(SystemTime::UNIX_EPOCH).ok());
        agent
            .metrics
            .credential_expiry
            .set(expiry.unwrap_or_default().as_secs().try_into()?);
        renewed
    }
}
