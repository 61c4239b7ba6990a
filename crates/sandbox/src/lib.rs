//! Who an attachment belongs to, whether its sandbox still lives, its lock and its record.

mod liveness;
mod lock;
mod machine;
mod owner;
pub mod record;
mod search;
mod target;

pub use liveness::{Liveness, Observer, Sandbox};
pub use lock::Lock;
pub use machine::{boot_id, host_name, kernel_release, machine_id, product_uuid, uptime};
pub use owner::{Owner, digest, hex_digest};
pub use search::visible_namespaces;
pub use target::Target;
