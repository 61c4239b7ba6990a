//! The CNI protocol, versions 0.1.0 to 1.1.0, written once for every plugin.
//!
//! A plugin implements [`Plugin`] and its `main` calls [`run`], the only writer to stdout.

mod arguments;
mod call;
pub mod call_log;
mod config;
mod declined;
mod delegate;
mod environment;
mod error;
pub mod logging;
mod names;
mod plugin;
mod process;
mod result;
pub mod schema;
pub mod text;
mod version;

pub use arguments::{Arguments, Pod};
pub use call::{Attachment, Call};
pub use config::{
    COMMON_KEYS, Config, IgnoredKey, UnknownKeys, decode_noting, decode_strictly, key_meant,
    syntax_error,
};
pub use declined::Declined;
pub use delegate::Ipam;
pub use environment::Environment;
pub use error::{Code, Coded, Failure};
pub use names::{ContainerId, InterfaceName, NetworkName};
pub use plugin::{Plugin, serve};
pub use process::run;
pub use result::{Dns, Interface, IpConfig, NetworkResult, Route};
pub use version::Version;
