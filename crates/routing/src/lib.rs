//! Source routing in one network namespace: each address's traffic leaves by that address's own interface.
//!
//! Each entry point observes the pod, plans, and then executes the plan or reports what the plan would change. The
//! entry points block, and return with the calling thread in its original namespace. Calls that run at the same time
//! must each open their own [`Namespace`], because the lock that orders them belongs to the open file.

mod change;
mod config;
mod execute;
mod observe;
mod owned;
mod plan;
mod request;
#[cfg(test)]
mod tests;
mod verify;

use std::net::IpAddr;

use anyhow::Result;
use model::{InterfaceName, NetworkResult};
use netlink::{Namespace, Netlink};

pub use crate::config::{RESERVED_TABLES, RoutingCompatMode, RoutingConfig, Sysctls, Unbound};
use crate::execute::NamespaceLock;
use crate::observe::{ObservedLink, ObservedPod};
pub use crate::request::{RoutingRequest, ensure_short};

/// Gives an interface its tables, rules and sysctls, or changes nothing. Safe to repeat. Returns warnings.
pub fn apply(namespace: &Namespace, request: &RoutingRequest) -> Result<Vec<String>> {
    let _lock = NamespaceLock::acquire(namespace)?;
    namespace.visit(|| {
        let pod = Netlink::open()?;
        let observed = ObservedPod::read(&pod, &request.ifname, request.config.sysctls)?;
        execute::all_or_nothing(&pod, &plan::apply(request, &observed)?)?;
        Ok(plan::warnings(&observed, &request.config))
    })
}

/// Undoes [`apply`], even if the link is gone. The marks on the pod's rules and routes say what there is to undo.
///
/// `addresses` are the interface's, if the caller knows them, and keep a late call from touching a newer pod.
pub fn remove(
    namespace: &Namespace,
    ifname: &InterfaceName,
    addresses: &[IpAddr],
    sysctls: Sysctls,
) -> Result<()> {
    // A process in the pod can hold this lock, and must not delay the VF's return to the host.
    let _lock = NamespaceLock::acquire(namespace);
    namespace.visit(|| {
        let pod = Netlink::open()?;
        let observed = ObservedPod::read(&pod, ifname, sysctls)?;
        let changes = plan::remove(addresses, &observed, &observed.default_sysctls()?);
        execute::as_far_as_possible(&pod, &changes)
    })
}

/// Fails if the interface's routing is not as [`apply`] left it.
pub fn verify(namespace: &Namespace, request: &RoutingRequest) -> Result<()> {
    let read = || ObservedPod::read(&Netlink::open()?, &request.ifname, request.config.sysctls);
    verify::compare(request, &namespace.visit(read)?)
}

/// Refuses a config as [`apply`] would, in a pod whose only rail has this result. Needs no pod and no privileges.
pub fn dry_run(config: RoutingConfig, result: &NetworkResult) -> Result<()> {
    let request = RoutingRequest::new(config, result, &"net1".parse()?)?;
    let observed = ObservedPod {
        name: request.ifname.to_string(),
        link: Some(ObservedLink::with_addresses(
            2,
            request.ips.iter().map(|ip| ip.address),
        )),
        ..ObservedPod::default()
    };
    // The imagined link has no routes, and only `plan::verify` takes them from the result in both modes.
    plan::verify(&request, &observed).map(drop)
}
