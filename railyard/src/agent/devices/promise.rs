//! What a device's container was given.
//!
//! The kubelet keeps that for as long as the pod exists, even across a reboot, while a `uverbsN` can pass to another
//! RDMA device. A container that started then would have a file that is not its own.

use anyhow::{Result, ensure};
use sandbox::record::Record;
use serde::{Deserialize, Serialize};

use super::grant::File;
use crate::doctor::report::listed;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    /// By their paths on the host.
    pub files: Vec<String>,
    /// Whether it got them by a CDI name, whose files can still be changed.
    pub cdi: bool,
}

impl Record for Promise {
    const VERSION: u32 = 1;
    // A pod's admission does not wait for the disk. Without the record its container starts unchecked.
    const IS_DURABLE: bool = false;
}

impl Promise {
    pub fn ensure_kept(&self, id: &str, now: &[File]) -> Result<()> {
        let now: Vec<String> = now.iter().map(|(on_host, _)| on_host.clone()).collect();
        ensure!(
            self.files.iter().all(|file| now.contains(file)) && has_uverbs(&self.files) == has_uverbs(&now),
            "the container was given {} for device {id}, whose files are now {}: delete the pod, so that the next one \
             is given those",
            listed(&self.files),
            listed(&now)
        );
        Ok(())
    }
}

pub fn has_uverbs(files: &[String]) -> bool {
    files.iter().any(|file| file.contains("uverbs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_is_what_is_written() {
        let text = include_str!("fixtures/promise-1.json");
        let promise: Promise = serde_json::from_str(text).unwrap();
        assert_eq!(promise.files, ["/dev/infiniband/uverbs3", "/dev/infiniband/rdma_cm"]);
        assert_eq!(sandbox::record::encode(&promise).unwrap(), text.trim().as_bytes());
    }
}
