//! Many pods' addresses, without their ADDs.

use addresses::lease::{AddressKey, Holder, Lease, PodHolder};
use addresses::set::above;
use addresses::store::{Location, Store};
use sandbox::{Observer, Owner};

use crate::{Pod, in_parallel};

/// The range whose first addresses [`fill`] takes.
pub const RANGE: &str = "10.64.0.0/12";
const WRITERS: usize = 16;

/// Creates `count` Leases as the ADDs of pods like this one would, eight to a node.
pub fn fill(location: &Location, count: u32, like: &Pod) {
    let sandbox = Observer::new()
        .unwrap()
        .identify(&like.netns.open(), like.netns.path())
        .unwrap();
    let lease = |number: u32| {
        let (ifname, network) = ("net1".parse().unwrap(), "rail".parse().unwrap());
        let name = format!("worker-{number}");
        let pod_holder = PodHolder {
            owner: Owner {
                container_id: format!("{number:064x}").parse().unwrap(),
                ifname,
                network,
            },
            pod: Some(model::Pod {
                namespace: "other".into(),
                name,
                uid: Some(like.uid.clone()),
            }),
            node: format!("node-{}", number / 8),
            machine_id: sandbox::machine_id(),
            product_uuid: sandbox::product_uuid(),
            sandbox: Some(sandbox.clone()),
        };
        let address = above("10.64.0.1".parse().unwrap(), number.into()).unwrap();
        Lease::new(
            AddressKey::new("", address),
            Holder::Pod(Box::new(pod_holder)),
        )
    };
    in_parallel(WRITERS, 0..WRITERS, |writer| {
        crate::runtime().block_on(async {
            let store = location.open();
            for number in (0..count).skip(writer).step_by(WRITERS) {
                store.create(&lease(number)).await.unwrap().unwrap();
            }
        });
    });
}

/// The address that is `number` addresses after 10.0.0.0.
pub fn address(number: usize) -> String {
    format!(
        "10.{}.{}.{}",
        number >> 16,
        (number >> 8) & 255,
        number & 255
    )
}
