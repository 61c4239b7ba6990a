//! The specification's error codes, carried inside `anyhow` errors.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

/// What kind of failure a runtime is told about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Code(pub u32);

impl Code {
    /// The config's version is unknown, or older than the verb.
    pub const INCOMPATIBLE_VERSION: Self = Self(1);
    /// The config asks for something that the plugin or the device cannot do.
    pub const UNSUPPORTED_FIELD: Self = Self(2);
    /// The attachment does not exist.
    pub const UNKNOWN_CONTAINER: Self = Self(3);
    /// A `CNI_*` variable is missing or wrong.
    pub const BAD_ENVIRONMENT: Self = Self(4);
    /// A file or stream could not be read or written.
    pub const IO: Self = Self(5);
    /// Input is not JSON, or a result is not a result.
    pub const UNDECODABLE: Self = Self(6);
    /// A key is missing or has a bad value.
    pub const INVALID_CONFIG: Self = Self(7);
    /// `CNI_NETNS` is not a pod's network namespace.
    pub const BAD_NAMESPACE: Self = Self(8);
    /// The same call may work later.
    pub const TRY_LATER: Self = Self(11);
    /// STATUS: an ADD cannot work now.
    pub const UNAVAILABLE: Self = Self(50);
    /// STATUS: an ADD cannot work now, and running pods may suffer.
    pub const DEGRADED: Self = Self(51);
    /// CHECK: the attachment is no longer as ADD left it.
    pub const DAMAGED: Self = Self(100);
    /// Anything else, such as a change that the kernel refused.
    pub const INTERNAL: Self = Self(999);

    /// An error of this kind.
    pub fn error(self, message: impl Display) -> anyhow::Error {
        anyhow::Error::new(Failure {
            code: self,
            message: message.to_string(),
        })
    }

    /// The kind of an error, through any context added since; [`Code::INTERNAL`] if it was given none.
    pub fn of(error: &anyhow::Error) -> Self {
        error
            .downcast_ref::<Failure>()
            .map_or(Self::INTERNAL, |failure| failure.code)
    }
}

/// An error with its code, as the runtime receives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The kind of failure.
    pub code: Code,
    /// What failed, what was seen and what to do.
    pub message: String,
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// Gives an error its CNI code.
pub trait Coded<T> {
    /// Sets the code, in place of any earlier one, and keeps the text of every cause.
    fn code(self, code: Code) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Coded<T> for Result<T, E> {
    fn code(self, code: Code) -> anyhow::Result<T> {
        self.map_err(|error| code.error(format_args!("{:#}", error.into())))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn a_code_survives_added_context() {
        let error = Err::<(), _>(anyhow!("busy"))
            .code(Code::TRY_LATER)
            .context("locking")
            .unwrap_err();
        assert_eq!(
            (Code::of(&error), format!("{error:#}")),
            (Code::TRY_LATER, "locking: busy".into())
        );
    }

    #[test]
    fn an_error_without_a_code_is_internal() {
        assert_eq!(Code::of(&anyhow!("odd")), Code::INTERNAL);
    }
}
