//! Planning an ADD for a pod that does not exist, so that a chain's config can be judged as a whole.

use anyhow::Result;
use cni::Call;
use model::NetworkResult;
use netlink::Address;

use crate::observe::{Interface, Observed};
use crate::plan;
use crate::request::Request;

/// Refuses a config as ADD would, after plugins that have returned this result for the pod's one rail.
pub fn rehearse(call: &Call, result: &NetworkResult) -> Result<()> {
    let (name, link) = ("net1", 2);
    let request = Request::parse(call, result, &name.parse()?)?;
    let on_link = |ip: &model::IpConfig| Address {
        link,
        address: ip.address,
        is_global: true,
        is_permanent: true,
    };
    let interface = Interface {
        index: link,
        is_up: true,
        addresses: request.ips.iter().map(on_link).collect(),
    };
    // Unlike ADD as `sbr`, this takes the result's routes for the link's.
    plan::verify(
        &request,
        &Observed {
            name: name.into(),
            link: Some(interface),
            ..Observed::default()
        },
    )
    .map(drop)
}
