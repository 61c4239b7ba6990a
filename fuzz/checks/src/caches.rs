//! The cache files of sriov-cni, ib-sriov-cni and rdma-cni.

use attach::upstream::cache::{Writer, decode};
use vf::DevicePlan;

use crate::assert_stays_in_its_directory;

/// The input is a file's content, which is read as each plugin's.
pub fn check(input: &[u8]) -> bool {
    let plans = [Writer::Rdma, Writer::Sriov, Writer::IbSriov]
        .map(|writer| Some(decode(writer, input).ok()?.plan));
    for plan in plans.iter().flatten() {
        assert_stays_in_its_directory(&plan.device.to_string());
        assert_eq!(
            serde_json::from_value::<DevicePlan>(serde_json::json!(plan)).unwrap(),
            *plan
        );
        // Undo looks for a moved RDMA device by name, and an empty name would ask the kernel for a new one.
        assert!(!plan.moves_rdma() || plan.rdma_name().is_some_and(|name| !name.is_empty()));
        assert!(
            plan.original
                .link
                .iter()
                .all(|link| !link.name.is_empty() && link.mtu != Some(0))
        );
    }
    plans.iter().any(Option::is_some)
}
