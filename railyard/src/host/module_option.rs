//! Whether the option for exclusive mode reaches the RDMA core, which reads options only as it loads.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use netlink::{Rdma, RdmaMode};

/// Railyard's file in /etc/modprobe.d.
pub const FILE: &str = "railyard-rdma.conf";

const ON_COMMAND_LINE: &str = "ib_core.netns_mode=0";

/// Why the option in /etc/modprobe.d has no effect, and how to fix that.
pub struct MissedOption {
    pub cause: String,
    pub remedy: String,
}

impl MissedOption {
    /// Some if the option was in `modprobe_dir` before this boot, and the mode is shared all the same.
    pub fn at_this_boot(modprobe_dir: &Path) -> Option<Self> {
        let uptime = sandbox::uptime().ok()?;
        if Rdma::open().ok()??.mode().ok()? != RdmaMode::Shared {
            return None;
        }
        let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        let file = fs::read_dir(modprobe_dir)
            .ok()?
            .flatten()
            .map(|file| file.path())
            .find(|path| age(path) > Some(uptime) && has_the_option(path))?;
        let cause = format!(
            "modprobe.d/{} asks for exclusive mode, but this boot loaded ib_core without it, as \
             an initramfs does",
            file.file_name()?.display()
        );
        Some(Self::with_remedy(
            cause,
            "`update-initramfs -u` or `dracut -f`",
        ))
    }

    /// Some if the next boot will load the RDMA core without Railyard's file in `modprobe_dir`, or may.
    pub fn at_next_boot(modprobe_dir: &Path) -> Option<Self> {
        if fs::read_to_string("/proc/cmdline")
            .ok()?
            .split_whitespace()
            .any(|word| word == ON_COMMAND_LINE)
        {
            return None;
        }
        // Only a module that was loaded has a state.
        let module = Path::new("/sys/module/ib_core");
        if module.exists() && !module.join("initstate").exists() {
            let remedy = format!("add {ON_COMMAND_LINE} to the kernel's command line, and reboot");
            return Some(Self {
                cause: "ib_core is built into the kernel, so it reads no file".into(),
                remedy,
            });
        }
        let Some(initramfs) = Initramfs::find() else {
            return Self::at_this_boot(modprobe_dir);
        };
        let image = &initramfs.image;
        let cause = match initramfs.loads_the_core_without_the_option() {
            Ok(false) => return None,
            Ok(true) => format!("{image} has ib_core, and not yet {FILE}"),
            Err(error) => format!(
                "{image} may have ib_core without {FILE} ({}: {error})",
                initramfs.lister
            ),
        };
        Some(Self::with_remedy(cause, initramfs.rebuild))
    }

    fn with_remedy(cause: String, rebuild: &str) -> Self {
        let remedy = format!(
            "rebuild the initramfs with {rebuild}, or add {ON_COMMAND_LINE} to the kernel's command line; then reboot"
        );
        Self { cause, remedy }
    }
}

fn has_the_option(path: &Path) -> bool {
    let is_the_option = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        matches!(words[..], ["options", "ib_core" | "ib-core", ..])
            && words.contains(&"netns_mode=0")
    };
    path.extension()
        .is_some_and(|extension| extension == "conf")
        && fs::read_to_string(path).is_ok_and(|text| text.lines().any(is_the_option))
}

/// The running kernel's initramfs, with the programs of its distribution.
struct Initramfs {
    image: String,
    lister: &'static str,
    rebuild: &'static str,
}

impl Initramfs {
    fn find() -> Option<Self> {
        let release = sandbox::kernel_release().ok()?;
        let initramfs_tools = Self {
            image: format!("/boot/initrd.img-{release}"),
            lister: "lsinitramfs",
            rebuild: "`update-initramfs -u`",
        };
        let dracut = |image| Self {
            image,
            lister: "lsinitrd",
            rebuild: "`dracut -f`",
        };
        let candidates = [
            initramfs_tools,
            dracut(format!("/boot/initramfs-{release}.img")),
            dracut(format!("/boot/initrd-{release}")),
        ];
        candidates
            .into_iter()
            .find(|initramfs| Path::new(&initramfs.image).exists())
    }

    fn loads_the_core_without_the_option(&self) -> Result<bool> {
        let listing = Command::new(self.lister).arg(&self.image).output()?;
        ensure!(listing.status.success(), "{}", listing.status);
        let files = String::from_utf8_lossy(&listing.stdout);
        Ok(files.contains("/ib_core.ko") && !files.contains(FILE))
    }
}
