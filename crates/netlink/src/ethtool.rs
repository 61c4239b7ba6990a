//! A driver's own counters, as `ethtool -S` prints them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;

use crate::channel::parse_text;
use crate::{Link, Netlink};

const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const STATS_SET: u32 = 1;
const NAME_LENGTH: usize = 32;
/// Older kernels write all that the driver has, whatever size they are told, and a driver's count can grow between two
/// calls. So the buffer holds a million counters, where mlx5 has some thousands. Pages that stay unwritten cost nothing,
/// because the C library maps a block of this size anew each time.
const BUFFER: usize = (1 << 20) * NAME_LENGTH;

impl Netlink {
    /// The counters whose names are `wanted`; none if the driver has no counters.
    pub fn driver_counters(
        &self,
        link: &Link,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, u64>> {
        let read = || {
            let names = self.ethtool(link, &[GET_STRINGS, STATS_SET], NAME_LENGTH)?;
            let counts = self.ethtool(link, &[GET_STATS], size_of::<u64>())?;
            let (names, counts) = (names.as_chunks::<NAME_LENGTH>().0, counts.as_chunks().0);
            ensure!(
                names.len() == counts.len(),
                "they changed while they were read"
            );
            let all = names.iter().zip(counts);
            let all = all.map(|(name, &count)| (parse_text(name), u64::from_ne_bytes(count)));
            Ok(all.filter(|(name, _)| wanted(name)).collect())
        };
        read().with_context(|| format!("cannot read the counters of {}", link.name))
    }

    /// The entries of a command whose header is `start`, followed by the number of entries.
    fn ethtool(&self, link: &Link, start: &[u32], entry_length: usize) -> Result<Vec<u8>> {
        let start: Vec<u8> = start.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let mut buffer = vec![0_u8; BUFFER];
        buffer[..start.len()].copy_from_slice(&start);
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_data: buffer.as_mut_ptr().cast(),
            },
        };
        for (target, byte) in request.ifr_name.iter_mut().zip(link.name.bytes()) {
            *target = libc::c_char::from_ne_bytes([byte]);
        }
        let socket = self.channel.as_fd().as_raw_fd();
        // SAFETY: `request` and `buffer` outlive the call, and no driver has enough counters to fill `buffer`.
        match Errno::result(unsafe {
            libc::ioctl(socket, libc::SIOCETHTOOL as _, &raw mut request)
        }) {
            Err(Errno::EOPNOTSUPP) => return Ok(Vec::new()),
            done => done?,
        };
        let (&count, entries) = buffer[start.len()..]
            .split_first_chunk()
            .context("no reply")?;
        let entries = entries.get(..u32::from_ne_bytes(count) as usize * entry_length);
        Ok(entries.context("there are too many")?.to_vec())
    }
}
