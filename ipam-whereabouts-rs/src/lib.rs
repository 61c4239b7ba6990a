//! `ipam-whereabouts-rs`, also installed as `whereabouts`: gives out an address of the right ToR's range.
//!
//! Each verb parses the CNI call and hands the work to the `addresses` crate.

mod request;

use std::path::Path;
use std::time::Duration;

use addresses::ReleaseOptions;
use addresses::config::{
    Addressing, CompatMode, IN_SWEEP, IpamSection, IpamSettings, NODE_NAME, PfSelector, Reserve,
};
use anyhow::Result;
use cni::{Call, Plugin};
use model::{Attachment, ErrorKind, NetworkResult, WithKind};
use sandbox::{Owner, Target};

use request::parse_pf_selector;
pub use request::parse_request;

/// The plugin.
pub struct Whereabouts;

impl Plugin for Whereabouts {
    const ABOUT: &str = concat!(
        "ipam-whereabouts-rs ",
        env!("CARGO_PKG_VERSION"),
        ": ",
        env!("CARGO_PKG_DESCRIPTION")
    );
    /// Above the longest `ipam.timeout`, and below what a calling plugin waits.
    const TIME_LIMIT: Duration = Duration::from_secs(38);

    async fn add(
        &self,
        call: &Call,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<NetworkResult> {
        let (settings, addressing) = parse_config(call)?;
        for mistake in &addressing.ignored {
            log::warn!("ignored: {mistake}");
        }
        let mut request = parse_request(call)?;
        request.pf = parse_pf_selector(call, &addressing)?;
        let target = open_target(call, attachment, netns)?;
        addresses::allocate(&settings, &target, &addressing, &request).await
    }

    async fn del(&self, call: &Call, attachment: &Attachment, _: Option<&Path>) -> Result<()> {
        let section = IpamSection::salvage(&call.config, compat_mode(call))?;
        let settings = start_logging(call, &section)?;
        let device = match section.reserve() {
            Reserve::Device => call
                .config
                .decode()
                .and_then(|pf: PfSelector| pf.reserving_device())
                .ok(),
            Reserve::Pod => None,
        };
        let options = ReleaseOptions {
            device,
            was_allocated: call.config.get("prevResult").is_some(),
            is_in_container: call.environment.get(IN_SWEEP).is_some(),
        };
        addresses::release(&settings, &Owner::new(&call.network, attachment), options).await
    }

    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
        let (settings, addressing) = parse_config(call)?;
        let target = open_target(call, attachment, netns)?;
        let previous = call.required_previous_result()?;
        addresses::verify(&settings, &target, &addressing, &previous).await
    }

    async fn gc(&self, call: &Call, valid: Option<&[Attachment]>) -> Result<()> {
        let (settings, _) = parse_config(call)?;
        addresses::collect_garbage(&settings, &call.network, valid).await
    }

    async fn status(&self, call: &Call) -> Result<()> {
        let (settings, addressing) = parse_config(call)?;
        let pf = parse_pf_selector(call, &addressing).with_kind(ErrorKind::Unavailable)?;
        addresses::ensure_available(&settings, &addressing, &pf)
            .await
            .with_kind(ErrorKind::Unavailable)
    }
}

fn compat_mode(call: &Call) -> CompatMode {
    CompatMode::from_plugin_name(&call.environment.invoked_as)
}

fn parse_config(call: &Call) -> Result<(IpamSettings, Addressing)> {
    let section = IpamSection::read(&call.config, compat_mode(call))?;
    Ok((start_logging(call, &section)?, section.addressing()?))
}

/// Starts the log that the section's settings ask for, and returns those settings.
fn start_logging(call: &Call, section: &IpamSection) -> Result<IpamSettings> {
    let settings = section.settings(call.environment.get(NODE_NAME).cloned())?;
    cni::logging::start(settings.log_level, settings.log_file.as_deref());
    Ok(settings)
}

fn open_target(call: &Call, attachment: &Attachment, netns: &Path) -> Result<Target> {
    let owner = Owner::new(&call.network, attachment);
    Target::open(owner, call.arguments.pod(), netns)
}
