//! The exclusion of a PF's own address: an ordinary one, which also says whose it is.

use addresses::lease::{AddressKey, Holder, Lease};
use addresses::store::Query;
use addresses::store::object::{self, Object};
use ipnetwork::IpNetwork;
use kube::ResourceExt;

const NODE: &str = "railyard.cni/node";
const PF: &str = "railyard.cni/pf";
const ADDRESS: &str = "railyard.cni/pf-address";

/// An address of a node's PF.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PfAddress {
    pub node: String,
    /// The PF's link.
    pub pf: String,
    /// With its prefix length, from which `pf_subnet` makes a range.
    pub address: IpNetwork,
}

impl PfAddress {
    pub fn of(object: &Object) -> Option<Self> {
        let text = |key| object.annotations().get(key).cloned();
        Some(Self {
            address: text(ADDRESS)?.parse().ok()?,
            pf: text(PF)?,
            node: text(NODE)?,
        })
    }

    pub fn exclusion(&self, space: &str) -> Lease {
        let reason = format!("the address of PF {} on node {}", self.pf, self.node);
        Lease::new(
            AddressKey::new(space, self.address.ip()),
            Holder::Excluded { reason },
        )
    }

    /// The exclusion with its node's label, so that the node's agent watches it along with its pods' Leases.
    pub fn object(&self, space: &str) -> Object {
        let mut object = object::encode(&self.exclusion(space), None);
        let selector = object::selector(&Query::Node(self.node.clone()));
        object.labels_mut().extend(
            selector
                .split_once('=')
                .map(|(key, value)| (key.into(), value.into())),
        );
        let whose = [
            (NODE, self.node.clone()),
            (PF, self.pf.clone()),
            (ADDRESS, self.address.to_string()),
        ];
        object
            .annotations_mut()
            .extend(whose.map(|(key, value)| (key.into(), value)));
        object
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_is_read_and_written_as_released() {
        let sample: Object = serde_json::from_str(include_str!("pf-exclusion.json")).unwrap();
        let own = PfAddress {
            node: "gpu-17".into(),
            pf: "rail0".into(),
            address: "192.168.8.1/24".parse().unwrap(),
        };
        assert_eq!(PfAddress::of(&sample).as_ref(), Some(&own));
        assert_eq!(object::decode(&sample).unwrap().lease, own.exclusion(""));
        assert_eq!(own.object(""), sample);
    }
}
