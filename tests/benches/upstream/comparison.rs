//! Every IPAM on one API server. Railyard works under the chart's account, policies and priority level, and the others
//! as an administrator, whom the server never throttles.

use serde_json::json;
use support::rig::merged;
use support::{Invocation, lab};

use crate::Bench;
use crate::contender::{FLOOR, OURS, Site, WHEREABOUTS};
use crate::server::{NODE, Server};
use crate::spiderpool::Spiderpool;

pub const RESERVED: &str = "Railyard, reserved";
/// For the comparison with the floor, whose empty Lease the chart's policies would refuse.
pub const AS_ADMINISTRATOR: &str = "Railyard, administrator";
pub const SPIDERPOOL: &str = "Spiderpool";
pub const CONTENDERS: [&str; 6] = [
    RESERVED,
    OURS,
    AS_ADMINISTRATOR,
    FLOOR,
    SPIDERPOOL,
    WHEREABOUTS,
];
/// As many as a large node has.
const DEVICES: usize = 256;

pub struct Comparison<'a> {
    bench: &'a Bench,
    server: &'a Server,
    administrator: Site<'a>,
    plugins: Site<'a>,
    spiderpool: Spiderpool<'a>,
}

impl<'a> Comparison<'a> {
    /// Also fills the caches of the machine and of the server.
    pub fn start(bench: &'a Bench, server: &'a Server) -> Self {
        let comparison = Self {
            bench,
            server,
            administrator: Site::new(bench, &server.kubeconfig),
            plugins: Site::new(bench, &server.install_chart()),
            spiderpool: Spiderpool::start(bench, server),
        };
        for contender in CONTENDERS {
            comparison.add_and_delete(&comparison.calls(contender, 1, 20));
        }
        comparison
    }

    /// One contender's calls for new pods, in the range with this number. Reserving devices have their addresses.
    pub fn calls(&self, contender: &str, range: usize, count: usize) -> Vec<Invocation> {
        let prefix = format!("10.{range}");
        let range = format!("{prefix}.0.0/22");
        let call = |number: usize| match contender {
            RESERVED => self.own_call(&self.plugins, &range, "device").with(
                "deviceID",
                json!(format!("0000:{:02x}:00.1", number % DEVICES)),
            ),
            OURS => self.own_call(&self.plugins, &range, "pod"),
            AS_ADMINISTRATOR => self.own_call(&self.administrator, &range, "pod"),
            _ => self.administrator.call(contender, &range),
        };
        if contender == SPIDERPOOL {
            return self.spiderpool.calls(&prefix, count);
        }
        if contender == RESERVED {
            self.add_and_delete(&Vec::from_iter((0..count).map(call)));
        }
        (0..count).map(call).collect()
    }

    /// Each range has its own `dataDir`. A burst's pods are never deleted, and an ADD reads all of its node's records.
    fn own_call(&self, site: &Site, range: &str, reserve: &str) -> Invocation {
        let ipam = site.ipam(
            OURS,
            &format!("{reserve}-{}", range.replace('/', "-")),
            range,
        );
        self.bench
            .call(
                &lab::executable("ipam-whereabouts-rs"),
                &merged(ipam, &json!({"reserve": reserve})),
            )
            .env("NODENAME", NODE)
    }

    fn add_and_delete(&self, calls: &[Invocation]) {
        self.server.enter(|| {
            for call in calls {
                call.add().ok();
                call.del().ok();
            }
        });
    }
}
