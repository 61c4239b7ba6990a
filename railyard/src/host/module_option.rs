//! Whether the option for exclusive mode reaches the RDMA core. That reads it once, as it loads.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use netlink::{Rdma, RdmaMode};

/// Railyard's file in /etc/modprobe.d.
pub const FILE: &str = "railyard-rdma.conf";

const ON_COMMAND_LINE: &str = "ib_core.netns_mode=0";

/// Why the option in /etc/modprobe.d has no effect, and the step that gives it one.
#[derive(Debug)]
pub struct MissedOption {
    pub cause: String,
    pub remedy: String,
}

/// The running kernel's initramfs, with the programs of its distribution.
struct Initramfs {
    image: PathBuf,
    lister: &'static str,
    rebuild: &'static str,
}

impl MissedOption {
    /// Some if the option was in `modprobe_dir` before this boot, and the mode is shared all the same.
    pub fn at_this_boot(modprobe_dir: &Path) -> Option<Self> {
        let (uptime, mode) = (sandbox::uptime().ok()?, Rdma::open().ok()??.mode().ok()?);
        let is_from_before_boot = |path: &PathBuf| {
            let age = path
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            age.is_some_and(|age| age > uptime)
        };
        let files = fs::read_dir(modprobe_dir)
            .ok()
            .filter(|_| mode == RdmaMode::Shared)?
            .flatten();
        let file = files
            .map(|file| file.path())
            .filter(is_from_before_boot)
            .find(|path| has_the_option(path))?;
        Some(Self::with_remedy(
            format!(
                "modprobe.d/{} asks for exclusive mode, but this boot loaded ib_core without it, as an initramfs does",
                file.file_name()?.display()
            ),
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
        let image = initramfs.image.display();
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
    let is_it = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        matches!(words[..], ["options", "ib_core" | "ib-core", ..])
            && words.contains(&"netns_mode=0")
    };
    path.extension().is_some_and(|it| it == "conf")
        && fs::read_to_string(path).is_ok_and(|text| text.lines().any(is_it))
}

impl Initramfs {
    fn find() -> Option<Self> {
        let release = sandbox::kernel_release().ok()?;
        let kinds = [
            (
                format!("/boot/initrd.img-{release}"),
                "lsinitramfs",
                "`update-initramfs -u`",
            ),
            (
                format!("/boot/initramfs-{release}.img"),
                "lsinitrd",
                "`dracut -f`",
            ),
            (format!("/boot/initrd-{release}"), "lsinitrd", "`dracut -f`"),
        ];
        let all = kinds.map(|(image, lister, rebuild)| Self {
            image: image.into(),
            lister,
            rebuild,
        });
        all.into_iter().find(|initramfs| initramfs.image.exists())
    }

    fn loads_the_core_without_the_option(&self) -> Result<bool> {
        let listing = Command::new(self.lister).arg(&self.image).output()?;
        ensure!(listing.status.success(), "{}", listing.status);
        let files = String::from_utf8_lossy(&listing.stdout);
        Ok(files.contains("/ib_core.ko") && !files.contains(FILE))
    }
}
