//! A plugin's log: stderr, or the file that its config names. Never stdout.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use env_logger::{Builder, Target};
use log::LevelFilter;
use nix::fcntl::OFlag;

/// The libraries' debug lines could hold a credential, so only these crates' lines follow the configured level.
const OUR_CRATES: [&str; 8] = [
    "addresses",
    "attach",
    "cni",
    "ipam_whereabouts_rs",
    "netlink",
    "sandbox",
    "topology",
    "vf",
];

/// Starts the log; later calls do nothing. If the file cannot be opened, the log goes to stderr and the call goes on.
pub fn start(level: LevelFilter, file: Option<&Path>) {
    let mut builder = Builder::new();
    builder
        .filter_level(level.min(LevelFilter::Warn))
        .format_timestamp_millis();
    for name in OUR_CRATES {
        builder.filter_module(name, level);
    }
    if let Some(path) = file {
        // Logs are often kept in /tmp, where anyone could have put a link or a pipe under that name.
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        match OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(flags.bits())
            .open(path)
        {
            Ok(file) => _ = builder.target(Target::Pipe(Box::new(file))),
            Err(error) => {
                eprintln!("cannot open the log file {path:?} ({error}): logging to stderr")
            }
        }
    }
    _ = builder.try_init();
}
