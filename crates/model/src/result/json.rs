//! Reads and writes a result in the JSON of each CNI version.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::{Dns, Interface, IpConfig, NetworkResult, Route};
use crate::{Version, text};

/// The keys of every version. No key changed its meaning, so a result is read without trusting its `cniVersion`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AnyVersion {
    interfaces: Vec<Interface>,
    ips: Vec<IpConfig>,
    routes: Vec<Route>,
    dns: Dns,
    ip4: Option<Family>,
    ip6: Option<Family>,
}

/// One address family of a result before 0.3.0.
#[derive(Deserialize)]
struct Family {
    #[serde(deserialize_with = "text::cidr")]
    ip: IpNetwork,
    #[serde(default, deserialize_with = "text::optional_ip")]
    gateway: Option<IpAddr>,
    #[serde(default)]
    routes: Vec<Route>,
}

impl<'de> Deserialize<'de> for NetworkResult {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut any = AnyVersion::deserialize(deserializer)?;
        for family in any.ip4.into_iter().chain(any.ip6) {
            any.ips.push(IpConfig {
                address: family.ip,
                gateway: family.gateway,
                interface: None,
            });
            any.routes.extend(family.routes);
        }
        Ok(Self {
            interfaces: any.interfaces,
            ips: any.ips,
            routes: any.routes,
            dns: any.dns,
        })
    }
}

pub(super) fn encode(result: &NetworkResult, version: Version) -> Value {
    let mut object = json!({"cniVersion": version.as_str()});
    if version < Version::V0_3_0 {
        if let Some(ip) = result.ips.iter().find(|ip| ip.address.is_ipv4()) {
            object["ip4"] = family_json(ip, &result.routes);
        }
        if let Some(ip) = result.ips.iter().find(|ip| ip.address.is_ipv6()) {
            object["ip6"] = family_json(ip, &result.routes);
        }
    } else {
        let interfaces = result
            .interfaces
            .iter()
            .map(|link| interface_json(link, version));
        set_list(&mut object, "interfaces", interfaces);
        let ips = result.ips.iter().map(|ip| ip_json(ip, version));
        set_list(&mut object, "ips", ips);
        // From 0.3.0 Go's plugins print a route whole, so an IPAM's `mtu` or `priority` reaches the next plugin.
        let routes = result.routes.iter().map(|route| json!(route));
        set_list(&mut object, "routes", routes);
    }
    if version < Version::V1_0_0 || result.dns != Dns::default() {
        object["dns"] = json!(result.dns);
    }
    object
}

fn family_json(ip: &IpConfig, routes: &[Route]) -> Value {
    let mut family = json!({"ip": ip.address});
    if let Some(gateway) = ip.gateway {
        family["gateway"] = json!(gateway);
    }
    let routes = routes
        .iter()
        .filter(|route| route.dst.is_ipv4() == ip.address.is_ipv4())
        .map(|route| json!(Route::new(route.dst, route.gw)));
    set_list(&mut family, "routes", routes);
    family
}

fn set_list(object: &mut Value, key: &str, items: impl Iterator<Item = Value>) {
    let items: Vec<Value> = items.collect();
    if !items.is_empty() {
        object[key] = Value::Array(items);
    }
}

// Go's plugins print the keys of 1.1.0 at 1.0.0 too, and Multus reads `mtu` there.
fn interface_json(interface: &Interface, version: Version) -> Value {
    if version >= Version::V1_0_0 {
        json!(interface)
    } else {
        json!(Interface {
            mtu: None,
            socket_path: None,
            pci_id: None,
            ..interface.clone()
        })
    }
}

fn ip_json(ip: &IpConfig, version: Version) -> Value {
    let mut entry = json!(ip);
    if version < Version::V1_0_0 {
        entry["version"] = json!(if ip.address.is_ipv4() { "4" } else { "6" });
    }
    entry
}

#[cfg(test)]
mod tests {
    use super::*;

    fn newest() -> Value {
        json!({
            "cniVersion": "1.1.0",
            "interfaces": [{"name": "net1", "mac": "02:00:00:00:00:01", "mtu": 9000, "sandbox": "/n", "pciID": "0000:01:10.0"}],
            "ips": [
                {"address": "10.0.0.5/24", "gateway": "10.0.0.1", "interface": 0},
                {"address": "10.0.0.6/24", "interface": 0},
                {"address": "fd00::5/64", "interface": 0}
            ],
            "routes": [{"dst": "10.1.0.0/16", "gw": "10.0.0.1", "mtu": 1400}, {"dst": "fd01::/64"}],
            "dns": {"nameservers": ["10.0.0.2"]}
        })
    }

    fn read(value: Value) -> NetworkResult {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn the_newest_result_is_printed_as_it_came() {
        assert_eq!(read(newest()).to_json(Version::V1_1_0), newest());
    }

    #[test]
    fn before_1_0_addresses_name_their_family_and_links_have_three_keys() {
        let result = read(newest()).to_json(Version::V0_3_1);
        assert_eq!(
            result["interfaces"],
            json!([{"name": "net1", "mac": "02:00:00:00:00:01", "sandbox": "/n"}])
        );
        assert_eq!(result["ips"][0]["version"], "4");
        assert_eq!(
            result["ips"][2],
            json!({"version": "6", "address": "fd00::5/64", "interface": 0})
        );
    }

    #[test]
    fn before_0_3_each_family_has_its_first_address_and_its_routes() {
        let old = json!({
            "cniVersion": "0.2.0",
            "ip4": {"ip": "10.0.0.5/24", "gateway": "10.0.0.1", "routes": [{"dst": "10.1.0.0/16", "gw": "10.0.0.1"}]},
            "ip6": {"ip": "fd00::5/64", "routes": [{"dst": "fd01::/64"}]},
            "dns": {"nameservers": ["10.0.0.2"]}
        });
        assert_eq!(read(newest()).to_json(Version::V0_2_0), old);
        assert_eq!(read(old.clone()).to_json(Version::V0_2_0), old);
    }

    #[test]
    fn an_address_belongs_to_the_link_that_it_names_or_to_any_if_it_names_none() {
        let result = read(json!({
            "interfaces": [{"name": "host0"}, {"name": "net1"}],
            "ips": [
                {"address": "10.0.0.1/24", "interface": 0}, {"address": "10.0.0.2/24", "interface": 1},
                {"address": "10.0.0.3/24", "interface": -1}, {"address": "10.0.0.4/24"}
            ]
        }));
        let ips: Vec<String> = result
            .ips_of(&"net1".parse().unwrap())
            .map(|ip| ip.address.ip().to_string())
            .collect();
        assert_eq!(ips, ["10.0.0.2", "10.0.0.3", "10.0.0.4"]);
    }
}
