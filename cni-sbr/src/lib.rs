//! `cni-sbr`: a chained plugin that makes each address's traffic leave by its own interface.
//!
//! This crate only parses the call and prints the answer. The `routing` crate does the work.

mod config;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use cni::{Call, Plugin};
use model::{Attachment, ErrorKind, NetworkResult, Version, WithKind};
use netlink::Namespace;
use routing::{RoutingConfig, RoutingRequest, Sysctls};

pub use crate::config::parse_config;

/// The JSON Schema of the plugin's keys.
pub fn schema() -> schemars::Schema {
    model::schema::for_type::<config::SbrKeys>()
}

/// The plugin.
pub struct Sbr;

impl Plugin for Sbr {
    const ABOUT: &str = concat!(
        "cni-sbr ",
        env!("CARGO_PKG_VERSION"),
        ": makes each address's traffic leave by its own interface"
    );
    const TIME_LIMIT: Duration = Duration::from_secs(30);
    const AWAITS: bool = false;

    async fn add(
        &self,
        call: &Call,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<NetworkResult> {
        let result = call.required_previous_result()?;
        let request = parse_request(call, &result, attachment)?;
        for warning in routing::apply(&open_namespace(netns)?, &request)? {
            eprintln!("{warning}");
        }
        Ok(result)
    }

    /// Needs neither a valid config nor `prevResult`: the marks in the pod say what there is to undo.
    async fn del(&self, call: &Call, attachment: &Attachment, netns: Option<&Path>) -> Result<()> {
        let Some(namespace) = netns.map(Namespace::at).transpose()?.flatten() else {
            return Ok(());
        };
        let sysctls = parse_call(call).map_or(Sysctls::Untouched, |config| config.sysctls);
        let result = call.previous_result().ok().flatten().unwrap_or_default();
        let addresses: Vec<_> = result
            .ips_of(&attachment.ifname)
            .map(|ip| ip.address.ip())
            .collect();
        routing::remove(&namespace, &attachment.ifname, &addresses, sysctls)
    }

    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
        let request = parse_request(call, &call.required_previous_result()?, attachment)?;
        routing::verify(&open_namespace(netns)?, &request)
    }

    /// Everything that the plugin makes is inside a pod's namespace, and ends with the namespace.
    async fn gc(&self, _: &Call, _: Option<&[Attachment]>) -> Result<()> {
        Ok(())
    }

    async fn status(&self, call: &Call) -> Result<()> {
        parse_call(call).map(drop)
    }
}

fn parse_call(call: &Call) -> Result<RoutingConfig> {
    parse_config(&call.environment.invoked_as, &call.config)
}

fn parse_request(
    call: &Call,
    result: &NetworkResult,
    attachment: &Attachment,
) -> Result<RoutingRequest> {
    let mut request = RoutingRequest::new(parse_call(call)?, result, &attachment.ifname)?;
    request.may_omit_addresses = call.version < Version::V0_3_0;
    Ok(request)
}

fn open_namespace(path: &Path) -> Result<Namespace> {
    let remedy =
        || format!("CNI_NETNS is {path:?}, which is not a network namespace: name the pod's");
    Namespace::at(path)
        .and_then(|found| found.with_context(remedy))
        .with_kind(ErrorKind::BadNamespace)
}
