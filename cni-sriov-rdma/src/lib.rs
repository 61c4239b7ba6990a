//! Gives a pod a VF and its RDMA device, and gives both back as they were. Also answers to `sriov`, `rdma` and
//! `ib-sriov`, with the keys and defaults of those plugins.

mod add;
mod addressing;
mod check;
mod config;
mod device_info;
mod inspection;
mod probe;
mod readiness;
mod status;
mod teardown;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use cni::{Call, Plugin};
use model::{Attachment, NetworkResult};

pub use config::schema::schema;

/// Refuses a config as ADD would, before it looks at a pod, or returns what ADD would warn of.
pub fn validate(call: &Call) -> Result<Vec<String>> {
    config::Settings::of(call).map(|settings| settings.warnings)
}

/// The plugin.
pub struct SriovRdma;

impl Plugin for SriovRdma {
    const ABOUT: &str = concat!(
        "cni-sriov-rdma ",
        env!("CARGO_PKG_VERSION"),
        ": moves a VF and its RDMA device into a pod"
    );
    const TIME_LIMIT: Duration = Duration::from_secs(180);

    async fn add(
        &self,
        call: &Call,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<NetworkResult> {
        add::add(call, attachment, netns).await
    }

    async fn del(&self, call: &Call, attachment: &Attachment, netns: Option<&Path>) -> Result<()> {
        teardown::del(call, attachment, netns).await
    }

    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
        check::check(call, attachment, netns).await
    }

    async fn gc(&self, call: &Call, valid: Option<&[Attachment]>) -> Result<()> {
        teardown::gc(call, valid).await
    }

    async fn status(&self, call: &Call) -> Result<()> {
        status::status(call).await
    }
}
