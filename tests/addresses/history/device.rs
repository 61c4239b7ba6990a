//! What befalls a device that keeps its addresses, between its runtime's calls.

use std::sync::RwLock;

use addresses::lease::{AddressKey, Revision, Stored};
use addresses::plan::Pool;
use addresses::set::Span;
use addresses::store::Query;
use fastrand::Rng;
use serde_json::{Value, json};
use support::Invocation;
use support::rig::merged;

use crate::rig::{IPAM, Rig};

/// Minutes pass only by editing records, under this lock for writing. A repair holds it for reading, as a real one does
/// not last that long.
pub static CLOCK: RwLock<()> = RwLock::new(());

pub struct Device<'a> {
    rig: &'a Rig,
    node: &'static str,
    id: String,
    /// The deletes of the cluster sweep that are still on their way.
    deletes: Vec<(AddressKey, Revision)>,
}

impl<'a> Device<'a> {
    pub fn new(rig: &'a Rig, node: &'static str, number: usize) -> Self {
        Self {
            rig,
            node,
            id: format!("0000:3b:{number:02x}.0"),
            deletes: Vec::new(),
        }
    }

    pub fn call(&self, keys: Value) -> Invocation {
        let keys = merged(keys, &json!({"reserve": "device"}));
        self.rig
            .invocation(IPAM, self.node, &keys)
            .with("deviceID", json!(self.id))
    }

    pub fn give_back(&self) {
        let _no_time_passes = CLOCK.read().unwrap();
        _ = self.rig.give_back(self.node, &self.id);
    }

    /// The agent acts whether or not a pod runs. A node is rebooted or declared gone only once its pod has ended.
    pub fn meet_mishap(&mut self, random: &mut Rng, has_pod: bool) {
        match random.u8(..32) {
            0 | 1 => self.give_back(),
            2 => self.take_ahead(),
            3 if !has_pod => self.lose_touch(|record| record.confirmed_until = 0),
            4 if !has_pod => {
                self.lose_touch(|record| record.holder.boot_id = "an earlier boot".into())
            }
            5..16 => self.deliver_deletes(),
            _ => {}
        }
    }

    fn take_ahead(&self) {
        let pool = Pool {
            tor: None,
            subnet: "10.40.0.0/24".parse().unwrap(),
            usable: "10.40.0.1-10.40.0.24".parse::<Span>().unwrap().into(),
            gateway: None,
            routes: Vec::new(),
        };
        let device = self.id.parse().unwrap();
        _ = self.rig.on_node(self.node, async |allocator| {
            allocator.reserve(&device, "", &[pool]).await
        });
    }

    /// Marks the device's Leases as the cluster sweep does, and lets its wait pass.
    fn lose_touch(&mut self, pass_time: fn(&mut addresses::node::DeviceRecord)) {
        let _time_passes = CLOCK.write().unwrap();
        self.rig.session(async |session| {
            for Stored { lease, revision } in
                session.list(&Query::Node(self.node.into())).await.unwrap()
            {
                let address_key = lease.address_key.clone();
                if lease
                    .device_holder()
                    .is_some_and(|holder| holder.device.to_string() == self.id)
                    && let Some(marked) =
                        session.replace(&lease.adopted(), &revision).await.unwrap()
                {
                    self.deletes.push((address_key, marked));
                }
            }
        });
        self.rig.edit_device(self.node, &self.id, pass_time);
    }

    fn deliver_deletes(&mut self) {
        for (address_key, revision) in self.deletes.drain(..) {
            self.rig
                .session(async |session| session.delete(&address_key, &revision).await.unwrap());
        }
    }
}
