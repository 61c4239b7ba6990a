//! Finding network namespaces through /proc: those of threads, of open files and of mounts.
//!
//! Processes come and go meanwhile, so what cannot be read is skipped. A miss never proves a namespace gone.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use netlink::{Namespace, Netlink, PeerId};

/// A path that led to the namespace with this number.
#[derive(Debug)]
pub struct Sighting {
    pub peer_id: PeerId,
    pub path: PathBuf,
}

/// The visible namespaces that have a number in the host's.
pub fn sightings(host: &Netlink) -> Vec<Sighting> {
    let sighting = |(namespace, path)| {
        Some(Sighting {
            peer_id: host.peer_id(&namespace).ok()??,
            path,
        })
    };
    visible_namespaces().filter_map(sighting).collect()
}

/// Each network namespace in sight, once, with a path that led to it.
pub fn visible_namespaces() -> impl Iterator<Item = (Namespace, PathBuf)> {
    let (mut mount_namespaces, mut inodes) = (HashSet::new(), HashSet::new());
    let paths_of = move |process: PathBuf| {
        let is_new = fs::read_link(process.join("ns/mnt"))
            .is_ok_and(|mounts| mount_namespaces.insert(mounts));
        let mounted = if is_new {
            mounted_namespaces(&process)
        } else {
            Vec::new()
        };
        let threads = children(&process.join("task")).map(|thread| thread.join("ns/net"));
        mounted
            .into_iter()
            .chain(threads)
            .chain(children(&process.join("fd")).filter(|file| may_be_namespace(file)))
    };
    let paths = children(Path::new("/proc"))
        .filter(|directory| is_process(directory))
        .flat_map(paths_of);
    let opened = paths.filter_map(|path| Some((Namespace::at(&path).ok()??, path)));
    opened.filter(move |(namespace, _)| namespace.inode().is_ok_and(|inode| inodes.insert(inode)))
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

fn is_process(directory: &Path) -> bool {
    directory
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit))
}

/// Only the link's text is read, since opening any other file could block or act on a device. A namespace that
/// was opened through a mount which is now gone reads as `/`.
fn may_be_namespace(descriptor: &Path) -> bool {
    fs::read_link(descriptor).is_ok_and(|target| {
        target == Path::new("/") || target.to_string_lossy().starts_with("net:[")
    })
}

fn mounted_namespaces(process: &Path) -> Vec<PathBuf> {
    let table = fs::read(process.join("mountinfo")).unwrap_or_default();
    let mount_point = |line: &str| {
        let mut fields = line.split(' ').skip(3);
        let (root, mount_point) = (fields.next()?, fields.next()?);
        root.starts_with("net:[").then(|| {
            process
                .join("root")
                .join(mount_point.trim_start_matches('/'))
        })
    };
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(mount_point)
        .collect()
}
