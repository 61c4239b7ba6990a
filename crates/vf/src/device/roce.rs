//! An RDMA device's RoCE mode and ToS, in rdma_cm's configfs, and its traffic class, in sysfs.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use model::{ErrorKind, WithKind};
use topology::{PrivateMount, Sysfs};

use crate::{RdmaSetting, RoceMode};

const MODE_FILE: &str = "default_roce_mode";
const TOS_FILE: &str = "default_roce_tos";
const V2: &str = "RoCE v2";

/// The present value of the same kind as `kind`; none for a traffic class that the driver lacks.
pub fn read(sysfs: &Sysfs, name: &str, kind: RdmaSetting) -> Result<Option<RdmaSetting>> {
    let read = |file| in_rdma_cm(name, file, fs::read_to_string);
    Ok(Some(match kind {
        RdmaSetting::RoceMode(_) if read(MODE_FILE)?.trim() == V2 => {
            RdmaSetting::RoceMode(RoceMode::V2)
        }
        RdmaSetting::RoceMode(_) => RdmaSetting::RoceMode(RoceMode::V1),
        RdmaSetting::Tos(_) => RdmaSetting::Tos(read(TOS_FILE)?.trim().parse()?),
        RdmaSetting::TrafficClass(_) => {
            let rules = match fs::read_to_string(class_file(sysfs, name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                rules => {
                    rules.with_context(|| format!("cannot read the traffic class of {name}"))?
                }
            };
            RdmaSetting::TrafficClass(
                rules
                    .lines()
                    .find_map(|rule| rule.strip_prefix("Global tclass=")?.parse().ok()),
            )
        }
    }))
}

pub fn write(sysfs: &Sysfs, name: &str, setting: RdmaSetting) -> Result<()> {
    let write = |file, value: &str| in_rdma_cm(name, file, |path| fs::write(path, value));
    match setting {
        RdmaSetting::RoceMode(RoceMode::V1) => write(MODE_FILE, "IB/RoCE v1"),
        RdmaSetting::RoceMode(RoceMode::V2) => write(MODE_FILE, V2),
        RdmaSetting::Tos(tos) => write(TOS_FILE, &tos.to_string()),
        RdmaSetting::TrafficClass(class) => Ok(fs::write(
            class_file(sysfs, name),
            class.map_or(-1, i16::from).to_string(),
        )?),
    }
}

fn class_file(sysfs: &Sysfs, name: &str) -> PathBuf {
    sysfs.rdma_directory(name).join("tc/1/traffic_class")
}

/// Acts on a file in the device's configfs directory. rdma_cm keeps the values after that directory is removed.
fn in_rdma_cm<T>(name: &str, file: &str, act: impl FnOnce(PathBuf) -> io::Result<T>) -> Result<T> {
    const REMEDY: &str = "rdma.tos and rdma.roceMode need rdma_cm's directory in configfs: run `modprobe rdma_cm` on the \
                          node, or remove those keys";
    let open = || {
        // A container's sysfs has no configfs, and not every node mounts one.
        let configfs = PrivateMount::new(c"configfs")?;
        let directory = configfs.path().join("rdma_cm").join(name);
        match fs::create_dir(&directory) {
            Err(error) if !directory.is_dir() => Err(error.into()),
            _ => anyhow::Ok((configfs, directory)),
        }
    };
    let (_mount, directory) = open()
        .context(REMEDY)
        .with_kind(ErrorKind::UnsupportedField)?;
    let outcome = act(directory.join("ports/1").join(file));
    _ = fs::remove_dir(&directory);
    outcome
        .with_context(|| format!("{name} refuses its {file}: remove the key"))
        .with_kind(ErrorKind::UnsupportedField)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only NVIDIA's own driver has the file, so a plain one stands in for it.
    #[test]
    fn a_traffic_class_is_written_as_a_number_and_read_from_the_global_rule() {
        let root = tempfile::tempdir().unwrap();
        let sysfs = Sysfs::at(root.path());
        let kind = RdmaSetting::TrafficClass(Some(106));
        assert_eq!(read(&sysfs, "mlx5_2", kind).unwrap(), None);
        let file = root
            .path()
            .join("class/infiniband/mlx5_2/tc/1/traffic_class");
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        for (class, written, shown) in [(Some(106), "106", "Global tclass=106\n"), (None, "-1", "")]
        {
            write(&sysfs, "mlx5_2", RdmaSetting::TrafficClass(class)).unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), written);
            fs::write(&file, shown).unwrap();
            assert_eq!(
                read(&sysfs, "mlx5_2", kind).unwrap(),
                Some(RdmaSetting::TrafficClass(class))
            );
        }
    }
}
