//! A link's IPv4 and IPv6 settings, in the calling thread's namespace: use them inside [`crate::Namespace::run`].

use std::fmt::{self, Display};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// One of the settings that every link has, such as `Sysctl::Ipv4("arp_ignore")`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sysctl {
    /// `net.ipv4.conf.LINK.NAME`.
    Ipv4(&'static str),
    /// `net.ipv6.conf.LINK.NAME`.
    Ipv6(&'static str),
}

impl Sysctl {
    /// Reads the setting of a link, or of `all` or `default`.
    pub fn read(self, link: &str) -> Result<i32> {
        let read = || anyhow::Ok(fs::read_to_string(self.path(link)?)?.trim().parse()?);
        read().with_context(|| format!("cannot read {self} of {link}"))
    }

    /// Writes the setting of a link.
    pub fn write(self, link: &str, value: i32) -> Result<()> {
        let write = || {
            let mut file = OpenOptions::new().write(true).open(self.path(link)?)?;
            anyhow::Ok(file.write_all(value.to_string().as_bytes())?)
        };
        write().with_context(|| format!("cannot set {self} of {link} to {value}"))
    }

    /// The path is built from parts and never from a dotted name, so the dots of `rail0.100` stay dots.
    fn path(self, link: &str) -> Result<PathBuf> {
        ensure!(
            !["", ".", ".."].contains(&link) && !link.contains('/'),
            "that is not a link's name"
        );
        let (family, name) = match self {
            Self::Ipv4(name) => ("ipv4", name),
            Self::Ipv6(name) => ("ipv6", name),
        };
        Ok(["/proc/sys/net", family, "conf", link, name]
            .iter()
            .collect())
    }
}

impl Display for Sysctl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Ipv4(name) | Self::Ipv6(name)) = self;
        formatter.write_str(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_links_name_is_one_directory_whatever_it_holds() {
        let path = Sysctl::Ipv6("accept_ra").path("rail0.100").unwrap();
        assert_eq!(
            path,
            PathBuf::from("/proc/sys/net/ipv6/conf/rail0.100/accept_ra")
        );
        for bad in ["", ".", "..", "../all", "/etc"] {
            assert!(Sysctl::Ipv4("rp_filter").path(bad).is_err(), "{bad:?}");
        }
    }
}
