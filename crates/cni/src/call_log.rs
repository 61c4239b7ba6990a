//! The node's bounded log of every ADD and DEL, one JSON object a line. The agent turns the log into metrics and events.
//!
//! Plugins write the log only if its directory exists. `railyard install` creates that directory.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use model::{ErrorKind, NetworkResult, Pod};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Arguments, CallError, Declined, Environment, ErrorCode};

/// The current log. Rotation adds `.1` to the name.
pub const PATH: &str = "/var/log/railyard/calls.jsonl";

const VERSION: u32 = 1;
const ROTATION_SIZE: u64 = 2 << 20;
const MAX_TEXT: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(1);

/// One call of one plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// The format's version.
    pub version: u32,
    /// When the call ended, in seconds since 1970.
    pub time: u64,
    /// The name under which the plugin ran.
    pub plugin: String,
    /// `ADD` or `DEL`.
    pub verb: String,
    /// The pod, under a Kubernetes runtime.
    pub pod: Option<Pod>,
    /// `CNI_CONTAINERID`.
    pub container_id: String,
    /// `CNI_IFNAME`.
    pub ifname: String,
    /// How long the call took.
    pub seconds: f64,
    /// The addresses in the call's result.
    pub addresses: Vec<String>,
    /// The addresses that the IPAM was told not to give again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub declined: Vec<Declined>,
    /// The error's code, if the call failed.
    pub code: Option<ErrorCode>,
    /// The error's message, if the call failed.
    pub error: Option<String>,
    /// Whether the API server refused the plugin's credential, which the code does not tell.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unauthorized: bool,
}

/// Logs a finished call. A failure to write the log never fails the call.
pub(crate) fn append(
    environment: &Environment,
    reply: &Result<Option<Value>, CallError>,
    took: Duration,
) {
    let cut = |text: &str| text.chars().take(MAX_TEXT).collect::<String>();
    let variable = |name: &str| cut(&environment.text(name));
    let verb = variable("CNI_COMMAND");
    if (verb != "ADD" && verb != "DEL") || !Path::new(PATH).with_file_name("").exists() {
        return;
    }
    let result = reply
        .as_ref()
        .ok()
        .and_then(|result| NetworkResult::deserialize(result.as_ref()?).ok());
    let failure = reply.as_ref().err();
    let entry = Entry {
        version: VERSION,
        time: SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs(),
        plugin: environment.invoked_as.clone(),
        verb,
        pod: Arguments::parse(&variable("CNI_ARGS"))
            .ok()
            .and_then(|arguments| arguments.pod()),
        container_id: variable("CNI_CONTAINERID"),
        ifname: variable("CNI_IFNAME"),
        seconds: took.as_secs_f64(),
        addresses: result
            .unwrap_or_default()
            .ips
            .iter()
            .map(|ip| ip.address.to_string())
            .collect(),
        declined: Declined::all_in(environment).unwrap_or_default(),
        code: failure.map(|failure| failure.kind.into()),
        error: failure
            .and_then(|failure| failure.json["msg"].as_str())
            .map(cut),
        is_unauthorized: failure.is_some_and(|failure| failure.kind == ErrorKind::Unauthorized),
    };
    // The write runs on a thread that can be left behind, in case the log's disk hangs.
    let (done, finished) = mpsc::channel();
    _ = thread::Builder::new().spawn(move || done.send(write(Path::new(PATH), &entry)));
    _ = finished.recv_timeout(TIMEOUT);
}

fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    let mut file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    file.write_all(format!("{}\n", serde_json::to_string(entry)?).as_bytes())?;
    // Only one of the calls that find the log full may rotate it, or a nearly empty log would replace the full one.
    if file.metadata()?.len() > ROTATION_SIZE && file.try_lock().is_ok() && is_at(&file, path) {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    Ok(())
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(open), Ok(named)) if open.ino() == named.ino())
}

/// Reads the log as it grows, across its rotations.
#[derive(Debug)]
pub struct Follower {
    path: PathBuf,
    file: Option<BufReader<File>>,
    unfinished_line: Vec<u8>,
}

impl Follower {
    /// Starts at the log's present end.
    pub fn from_end(path: &Path) -> Self {
        let file = File::open(path)
            .and_then(|mut file| file.seek(SeekFrom::End(0)).map(|_| file))
            .ok();
        Self {
            path: path.to_owned(),
            file: file.map(BufReader::new),
            unfinished_line: Vec::new(),
        }
    }

    /// The entries added since the last call. Lines that a full disk cut short are skipped.
    pub fn read(&mut self) -> io::Result<Vec<Entry>> {
        let is_current = self
            .file
            .as_ref()
            .is_some_and(|file| is_at(file.get_ref(), &self.path));
        let mut entries = self.drain()?;
        if !is_current {
            self.file = File::open(&self.path).ok().map(BufReader::new);
            self.unfinished_line.clear();
            entries.extend(self.drain()?);
        }
        Ok(entries)
    }

    fn drain(&mut self) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        while let Some(file) = &mut self.file
            && file.read_until(b'\n', &mut self.unfinished_line)? > 0
            && self.unfinished_line.ends_with(b"\n")
        {
            entries.extend(serde_json::from_slice::<Entry>(&self.unfinished_line));
            self.unfinished_line.clear();
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/calls-1.jsonl");

    fn sample() -> Entry {
        serde_json::from_str(VERSION_1.lines().next().unwrap()).unwrap()
    }

    #[test]
    fn the_first_releases_log_is_read_and_written_alike() {
        let [released, written] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let mut follower = Follower::from_end(released.path());
        fs::write(&released, VERSION_1).unwrap();
        follower
            .read()
            .unwrap()
            .iter()
            .for_each(|entry| write(written.path(), entry).unwrap());
        assert_eq!(fs::read_to_string(written).unwrap(), VERSION_1);
    }

    #[test]
    fn the_log_stays_bounded_and_a_follower_misses_no_entry() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("calls.jsonl");
        let entry = Entry {
            error: Some("e".repeat(MAX_TEXT)),
            ..sample()
        };
        write(&path, &entry).unwrap();
        let (mut follower, mut seen) = (Follower::from_end(&path), Vec::new());
        for time in 1..=7000 {
            write(
                &path,
                &Entry {
                    time,
                    ..entry.clone()
                },
            )
            .unwrap();
            if time % 700 == 0 {
                seen.extend(follower.read().unwrap().iter().map(|entry| entry.time));
            }
        }
        assert_eq!(seen, (1..=7000).collect::<Vec<_>>());
        let size: u64 = fs::read_dir(&directory)
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        assert!(size <= 2 * ROTATION_SIZE + 2000, "{size}");
    }
}
