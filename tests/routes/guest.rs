//! A pod as the plugins before `cni-sbr` leave it. The pod is built and read with `ip`, never with our own code.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use support::{Invocation, Netns, Pod, lab, sh, try_sh, unique};

pub const POD_IPV4: &str = "10.244.0.5";
pub const POD_IPV6: &str = "fd44::5";
pub const SYSCTLS: [&str; 4] = ["arp_ignore", "arp_announce", "rp_filter", "accept_local"];

pub struct Guest {
    pub pod: Pod,
    /// Holds the far ends of links that lead nowhere.
    stubs: Netns,
}

/// One interface, and the result that describes it.
#[derive(Clone)]
pub struct Port {
    pub name: String,
    pub result: Value,
}

/// Runs lines of `ip` in a namespace.
#[track_caller]
pub fn ip(netns: &Netns, lines: &str) -> String {
    sh(&format!(
        "exec ip -n {} -batch - <<'END'\n{lines}\nEND",
        netns.name()
    ))
}

/// Sets sysctls under /proc/sys/net.
pub fn set(netns: &Netns, settings: &[(&str, i32)]) {
    netns.enter(|| {
        for (path, value) in settings {
            fs::write(format!("/proc/sys/net/{path}"), value.to_string()).unwrap();
        }
    });
}

/// A namespace whose IPv6 addresses work at once, and whose IPv4 defaults do not depend on this machine's.
pub fn prepare(netns: &Netns, rp_filter: i32) {
    set(
        netns,
        &[
            ("ipv6/conf/all/accept_dad", 0),
            ("ipv6/conf/default/accept_dad", 0),
        ],
    );
    for scope in ["all", "default"] {
        for name in SYSCTLS {
            set(
                netns,
                &[(
                    &format!("ipv4/conf/{scope}/{name}"),
                    if name == "rp_filter" { rp_filter } else { 0 },
                )],
            );
        }
    }
}

/// Joins two namespaces by a veth, and returns the name of the far end. Both ends are up.
pub fn cable(near: &Netns, name: &str, far: &Netns, bridge: Option<&str>) -> String {
    let end = unique("end");
    ip(
        near,
        &format!(
            "link add {name} up type veth peer name {end} netns {}",
            far.name()
        ),
    );
    ip(
        far,
        &format!(
            "link set {end} up {}",
            bridge
                .map(|bridge| format!("master {bridge}"))
                .unwrap_or_default()
        ),
    );
    end
}

impl Guest {
    /// With no link but `lo`, and a strict `rp_filter` as a Calico node hands down.
    pub fn bare() -> Self {
        let guest = Self {
            pod: Pod::create(),
            stubs: Netns::new("stubs"),
        };
        prepare(&guest.pod.netns, 1);
        guest
    }

    /// With an `eth0` that leads nowhere.
    pub fn new() -> Self {
        let guest = Self::bare();
        guest.add_eth0(&guest.stubs, POD_IPV4, POD_IPV6);
        guest
    }

    /// Calico's half in the pod: a /32 and a link-local gateway. Returns the node's end.
    pub fn add_eth0(&self, node: &Netns, ipv4: &str, ipv6: &str) -> String {
        let end = cable(&self.pod.netns, "eth0", node, None);
        self.ip(&format!(
            "address add {ipv4}/32 dev eth0\naddress add {ipv6}/128 dev eth0 nodad
             route add 169.254.1.1 dev eth0\nroute append default via 169.254.1.1 dev eth0
             route append default via fe80::1 dev eth0"
        ));
        end
    }

    /// A rail that leads nowhere. Each of `ips` is `ADDRESS/LENGTH` or `ADDRESS/LENGTH via GATEWAY`.
    pub fn rail(&self, name: &str, ips: &[&str]) -> Port {
        cable(&self.pod.netns, name, &self.stubs, None);
        self.address(name, ips)
    }

    /// `net1`, in both families and with gateways.
    pub fn usual_rail(&self) -> Port {
        self.rail(
            "net1",
            &["10.40.4.50/24 via 10.40.4.1", "fd40:4::50/64 via fd40:4::1"],
        )
    }

    /// `net1` with routes that stay in `main` and routes that leave it, all of them in its result.
    pub fn routed_rail(&self) -> Port {
        let routes = [
            ("10.40.6.0/24", "10.40.4.2"),
            ("0.0.0.0/0", "10.40.4.1"),
            ("fd40:6::/64", "fd40:4::2"),
            ("::/0", "fd40:4::1"),
        ];
        self.route(self.usual_rail(), &routes)
    }

    /// Gives an existing link its addresses.
    pub fn address(&self, name: &str, ips: &[&str]) -> Port {
        let ips: Vec<_> = ips
            .iter()
            .map(|ip| {
                ip.split_once(" via ")
                    .map_or((*ip, None), |(a, g)| (a, Some(g)))
            })
            .collect();
        let flags = |address: &str| if address.contains(':') { "nodad" } else { "" };
        let lines = ips
            .iter()
            .map(|(address, _)| format!("address add {address} dev {name} {}\n", flags(address)));
        self.ip(&lines.collect::<String>());
        let ips = ips.iter().map(
            |(address, gateway)| json!({"address": address, "gateway": gateway, "interface": 0}),
        );
        let interfaces = json!([{"name": name, "sandbox": self.pod.netns.path()}]);
        let result = json!({"cniVersion": "1.0.0", "interfaces": interfaces, "ips": ips.collect::<Vec<_>>()});
        Port {
            name: name.to_owned(),
            result,
        }
    }

    /// Adds routes to `main` and to the result, as an IPAM's are.
    pub fn route(&self, mut port: Port, routes: &[(&str, &str)]) -> Port {
        let lines = routes
            .iter()
            .map(|(dst, gw)| format!("route append {dst} via {gw} dev {}\n", port.name));
        self.ip(&lines.collect::<String>());
        port.result["routes"] = routes
            .iter()
            .map(|(dst, gw)| json!({"dst": dst, "gw": gw}))
            .collect();
        port
    }

    /// A call of `cni-sbr` with these keys.
    pub fn call(&self, port: &Port, keys: Value) -> Invocation {
        self.call_of(lab::executable("cni-sbr"), port, keys)
    }

    pub fn call_of(&self, program: PathBuf, port: &Port, keys: Value) -> Invocation {
        let mut config = json!({"cniVersion": "1.0.0", "name": "rail", "type": "sbr", "prevResult": port.result});
        config
            .as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        Invocation::for_program(program, &config)
            .pod(&self.pod)
            .ifname(&port.name)
    }

    /// A successful ADD, which a CHECK then accepts.
    #[track_caller]
    pub fn attach(&self, port: &Port, keys: Value) -> Invocation {
        let call = self.call(port, keys);
        call.add().ok();
        call.run("CHECK").ok();
        call
    }

    #[track_caller]
    pub fn ip(&self, lines: &str) -> String {
        ip(&self.pod.netns, lines)
    }

    /// The lines that `ip` prints for a command, with single spaces.
    pub fn lines(&self, command: &str) -> Vec<String> {
        let text = sh(&format!(
            "exec ip -o -n {} {command}",
            self.pod.netns.name()
        ));
        let words = |line: &str| {
            line.split_whitespace()
                .filter(|&word| word != "linkdown")
                .collect::<Vec<_>>()
                .join(" ")
        };
        text.lines().map(words).collect()
    }

    /// The kernel's answer to `ip route get QUERY`, as `LINK[ via GATEWAY][ table N]` or `unreachable`.
    #[track_caller]
    pub fn way(&self, query: &str) -> String {
        match try_sh(&format!(
            "exec ip -j -n {} route get {query}",
            self.pod.netns.name()
        )) {
            Ok(text) => {
                let route = &serde_json::from_str::<Value>(&text).unwrap()[0];
                let parts = [("", "dev"), (" via ", "gateway"), (" table ", "table")];
                parts
                    .iter()
                    .filter_map(|(label, key)| Some(format!("{label}{}", route[key].as_str()?)))
                    .collect()
            }
            Err(text) if text.contains("No route to host") || text.contains("unreachable") => {
                "unreachable".into()
            }
            Err(text) => panic!("{text}"),
        }
    }

    #[track_caller]
    pub fn assert_ways(&self, expected: &[(&str, &str)]) {
        for (query, way) in expected {
            assert_eq!(
                self.way(query),
                *way,
                "ip route get {query}\n{}",
                self.state().join("\n")
            );
        }
    }

    pub fn sysctls(&self, link: &str) -> [i32; 4] {
        let read =
            |name| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{link}/{name}")).unwrap();
        self.pod
            .netns
            .enter(|| SYSCTLS.map(|name| read(name).trim().parse().unwrap()))
    }

    /// Every rule, route and setting, sorted, but for the routes that the kernel adds in its own time.
    pub fn state(&self) -> Vec<String> {
        let mut state = [
            self.lines("-4 rule"),
            self.lines("-6 rule"),
            self.lines("route show table all"),
        ]
        .concat();
        let is_kernels =
            |line: &str| line.starts_with("fe80::/64") && line.contains("proto kernel");
        state.retain(|line| !line.contains("table local") && !is_kernels(line));
        let links = self.pod.netns.enter(|| {
            fs::read_dir("/proc/sys/net/ipv4/conf")
                .unwrap()
                .collect::<Vec<_>>()
        });
        for link in links
            .into_iter()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        {
            state.push(format!("{link}: {:?}", self.sysctls(&link)));
        }
        state.sort();
        state
    }

    /// The rules and routes that carry one of our marks.
    pub fn marked(&self) -> Vec<String> {
        self.state()
            .into_iter()
            .filter(|line| line.contains("proto 210") || line.contains("proto 211"))
            .collect()
    }
}
