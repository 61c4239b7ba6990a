//! The kubelet's gRPC interfaces: device plugins (`v1beta1`) and pod resources (`v1`), both on Unix sockets.
//!
//! The messages are declared here by their field numbers, so that a build needs no `protoc`.

pub mod checkpoint;
mod client;
pub mod messages;
mod server;

pub use client::{Client, Method};
pub use server::{DevicePlugin, serve};
pub use tonic::{Status, Streaming};

/// The kubelet's usual folder.
pub const FOLDER: &str = "/var/lib/kubelet";
/// Under it: where device plugins listen.
pub const PLUGINS: &str = "device-plugins";
/// Under it: where they register.
pub const REGISTRATION: &str = "device-plugins/kubelet.sock";
/// Under it: where the kubelet says which pod has which device.
pub const POD_RESOURCES: &str = "pod-resources/kubelet.sock";
