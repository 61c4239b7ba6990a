//! The numbers by which the protocol reports each kind of error.

use model::ErrorKind;
use serde::{Deserialize, Serialize};

/// The `code` of an error, as a runtime receives it. The specification defines those below 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ErrorCode(pub u32);

impl From<ErrorKind> for ErrorCode {
    fn from(kind: ErrorKind) -> Self {
        Self(match kind {
            ErrorKind::IncompatibleVersion => 1,
            ErrorKind::UnsupportedField => 2,
            ErrorKind::UnknownContainer => 3,
            ErrorKind::BadEnvironment => 4,
            ErrorKind::Io => 5,
            ErrorKind::Undecodable => 6,
            ErrorKind::InvalidConfig => 7,
            ErrorKind::BadNamespace => 8,
            ErrorKind::DeviceBusy
            | ErrorKind::NoCarrier
            | ErrorKind::Throttled
            | ErrorKind::Unauthorized
            | ErrorKind::TryLater => 11,
            ErrorKind::Unavailable => 50,
            ErrorKind::Degraded => 51,
            ErrorKind::Damaged => 100,
            ErrorKind::Exhausted => 110,
            ErrorKind::AddressTaken => 111,
            ErrorKind::Delegated(code) => code,
            ErrorKind::Internal => 999,
        })
    }
}

impl From<ErrorCode> for ErrorKind {
    fn from(ErrorCode(code): ErrorCode) -> Self {
        match code {
            1 => Self::IncompatibleVersion,
            2 => Self::UnsupportedField,
            3 => Self::UnknownContainer,
            4 => Self::BadEnvironment,
            5 => Self::Io,
            6 => Self::Undecodable,
            7 => Self::InvalidConfig,
            8 => Self::BadNamespace,
            11 => Self::TryLater,
            50 => Self::Unavailable,
            51 => Self::Degraded,
            100 => Self::Damaged,
            110 => Self::Exhausted,
            111 => Self::AddressTaken,
            999 => Self::Internal,
            other => Self::Delegated(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipams_code_reaches_the_runtime_unchanged() {
        for code in (0..=1000).map(ErrorCode) {
            assert_eq!(ErrorCode::from(ErrorKind::from(code)), code);
        }
    }
}
