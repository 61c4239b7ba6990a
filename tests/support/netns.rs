//! A named network namespace that lasts as long as its value.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use netlink::{LinkChange, Namespace, Netlink};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;

use crate::{lab, sh, sh_json, try_sh, unique};

/// A namespace under /run/netns, with `lo` up.
#[derive(Debug)]
pub struct Netns {
    name: String,
    path: PathBuf,
}

impl Netns {
    /// A new one, whose name starts with `prefix`.
    pub fn new(prefix: &str) -> Self {
        Self::named(&unique(prefix))
    }

    /// A new one with exactly this name, for a path that an earlier namespace had.
    pub fn named(name: &str) -> Self {
        lab::require("LAB_ISOLATED", "namespaces of its own, as root");
        let path = Path::new("/run/netns").join(name);
        fs::create_dir_all("/run/netns").unwrap();
        File::create(&path).unwrap();
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            mount(
                Some("/proc/thread-self/ns/net"),
                &path,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )
            .unwrap();
            Netlink::open()
                .unwrap()
                .change_link(1, LinkChange::Up)
                .unwrap();
        };
        thread::scope(|scope| scope.spawn(create).join().unwrap());
        Self {
            name: name.to_owned(),
            path,
        }
    }

    /// The namespace's name, for `ip -n`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The namespace's path, for `CNI_NETNS`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A handle, which keeps it alive.
    pub fn open(&self) -> Namespace {
        Namespace::at(&self.path).unwrap().unwrap()
    }

    /// Runs `work` on a thread inside it; processes started there are inside too.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.open().run(|| Ok(work())).unwrap()
    }

    /// Runs a script inside it, with its own view of /sys.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        try_sh(&self.inside(script))
    }

    /// The same, for a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&self.inside(script))
    }

    /// The same, for a script that prints JSON.
    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        sh_json(&self.inside(script))
    }

    fn inside(&self, script: &str) -> String {
        format!(
            "exec ip netns exec {} sh -ec '{}'",
            self.name,
            script.replace('\'', r"'\''")
        )
    }

    /// Unmounts the namespace and leaves a plain file at its path. The namespace dies soon after, unless it is held open.
    pub fn unmount(&self) {
        umount2(&self.path, MntFlags::MNT_DETACH).unwrap();
    }

    /// Unmounts the namespace and removes its path.
    pub fn destroy(&self) {
        _ = umount2(&self.path, MntFlags::MNT_DETACH);
        _ = fs::remove_file(&self.path);
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        self.destroy();
    }
}
