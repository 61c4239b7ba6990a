//! The kinds of failure that a caller can tell apart, carried inside `anyhow` errors.

use std::fmt::{self, Display};

/// What kind of failure an error is. The kind decides a retry; the message never does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The config's version is unknown, or older than the verb.
    IncompatibleVersion,
    /// The config asks for something that the plugin or the device cannot do.
    UnsupportedField,
    /// The attachment does not exist.
    UnknownContainer,
    /// A variable of the environment is missing or wrong.
    BadEnvironment,
    /// A file or stream could not be read or written.
    Io,
    /// Input is not JSON, or a result is not a result.
    Undecodable,
    /// A key is missing or has a bad value.
    InvalidConfig,
    /// The given namespace is not a pod's network namespace.
    BadNamespace,
    /// Another pod has the device, or the driver is resetting it.
    DeviceBusy,
    /// The link has no carrier.
    NoCarrier,
    /// The API server asks for fewer requests.
    Throttled,
    /// The API server does not accept the credential.
    Unauthorized,
    /// The same call may work later, for any other reason.
    TryLater,
    /// No pod can be attached now.
    Unavailable,
    /// No pod can be attached now, and running pods may suffer.
    Degraded,
    /// The attachment is no longer as it was made.
    Damaged,
    /// Every address of a range is held.
    Exhausted,
    /// A requested address is held by someone else.
    AddressTaken,
    /// Another project's IPAM failed with this code of its own.
    Delegated(u32),
    /// Anything else, such as a change that the kernel refused.
    Internal,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn error(self, message: impl Display) -> anyhow::Error {
        anyhow::Error::new(Failure {
            kind: self,
            message: message.to_string(),
        })
    }

    /// The kind of an error, through any context added since; [`Self::Internal`] if it was given none.
    pub fn from_error(error: &anyhow::Error) -> Self {
        error
            .downcast_ref::<Failure>()
            .map_or(Self::Internal, |failure| failure.kind)
    }

    /// Whether the same call may work later.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::DeviceBusy
                | Self::NoCarrier
                | Self::Throttled
                | Self::Unauthorized
                | Self::TryLater
        )
    }
}

#[derive(Debug)]
struct Failure {
    kind: ErrorKind,
    message: String,
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// Gives an error its kind.
pub trait WithKind<T> {
    /// Sets the kind, in place of any earlier one, and keeps the text of every cause.
    fn with_kind(self, kind: ErrorKind) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> WithKind<T> for Result<T, E> {
    fn with_kind(self, kind: ErrorKind) -> anyhow::Result<T> {
        self.map_err(|error| kind.error(format_args!("{:#}", error.into())))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn a_kind_survives_added_context() {
        let error = Err::<(), _>(anyhow!("busy"))
            .with_kind(ErrorKind::TryLater)
            .context("locking")
            .unwrap_err();
        assert_eq!(
            (ErrorKind::from_error(&error), format!("{error:#}")),
            (ErrorKind::TryLater, "locking: busy".into())
        );
    }

    #[test]
    fn an_error_without_a_kind_is_internal() {
        assert_eq!(ErrorKind::from_error(&anyhow!("odd")), ErrorKind::Internal);
    }
}
