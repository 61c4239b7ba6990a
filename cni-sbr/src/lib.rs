//! `cni-sbr`: a chained plugin that makes each address's traffic leave by its own interface.
//!
//! Every verb reads the same way: parse the call, observe the pod, plan, then apply the plan or compare with it.

mod apply;
mod change;
mod check;
mod claim;
mod config;
mod observe;
mod plan;
mod rehearsal;
mod request;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use cni::{Call, Plugin};
use model::{Attachment, NetworkResult};
use netlink::{Namespace, Netlink};
use sandbox::open_namespace;

use crate::config::Config;
use crate::observe::Observed;
pub use crate::rehearsal::rehearse;
use crate::request::Request;

/// Refuses a config as ADD would, before it looks at a pod.
pub fn validate(call: &Call) -> Result<()> {
    Config::parse(call).map(drop)
}

/// The JSON Schema of the plugin's keys.
pub fn schema() -> schemars::Schema {
    model::schema::for_type::<config::Keys>()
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
        let request = Request::parse(call, &result, &attachment.ifname)?;
        let namespace = open_namespace(netns)?;
        apply::lock(&namespace)?;
        let pod = enter(&namespace)?;
        let observed = Observed::read(&pod, &attachment.ifname, request.config.sets_sysctls)?;
        apply::all_or_nothing(&pod, &plan::attach(&request, &observed)?)?;
        for address in plan::unguarded(&observed, &request.config) {
            eprintln!(
                "eth0 has no default route, and no route that names its router, so replies from {address} may leave by \
                 a rail: name that router in podGateways"
            );
        }
        Ok(result)
    }

    /// Needs neither a valid config nor `prevResult`: the marks in the pod say what there is to undo.
    async fn del(&self, call: &Call, attachment: &Attachment, netns: Option<&Path>) -> Result<()> {
        let Some(namespace) = netns.map(Namespace::at).transpose()?.flatten() else {
            return Ok(());
        };
        let sets_sysctls = Config::parse(call).is_ok_and(|config| config.sets_sysctls);
        let result = call.previous_result().ok().flatten().unwrap_or_default();
        let addresses: Vec<_> = result
            .ips_of(&attachment.ifname)
            .map(|ip| ip.address.ip())
            .collect();
        // A process in the pod can hold this lock, and must not hold up the VF's return.
        _ = apply::lock(&namespace);
        let pod = enter(&namespace)?;
        let observed = Observed::read(&pod, &attachment.ifname, sets_sysctls)?;
        apply::as_far_as_possible(
            &pod,
            &plan::detach(&addresses, &observed, &observed.default_sysctls()?),
        )
    }

    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
        let request = Request::parse(call, &call.required_previous_result()?, &attachment.ifname)?;
        let observed = Observed::read(
            &enter(&open_namespace(netns)?)?,
            &attachment.ifname,
            request.config.sets_sysctls,
        )?;
        check::compare(&request, &observed)
    }

    /// Everything that the plugin makes is inside a pod's namespace, and ends with it.
    async fn gc(&self, _: &Call, _: Option<&[Attachment]>) -> Result<()> {
        Ok(())
    }

    async fn status(&self, call: &Call) -> Result<()> {
        Config::parse(call).map(drop)
    }
}

/// The plugin has nothing to do on the host, so it spares itself a thread and stays in the pod until it exits.
fn enter(namespace: &Namespace) -> Result<Netlink> {
    namespace.enter()?;
    Netlink::open()
}
