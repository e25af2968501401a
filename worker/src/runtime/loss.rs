//! Why a call to a sandbox gave no result, and whose doing that was.

use rollfarm_proto::guest::{Failure, failure::Cause};

use crate::fault::Fault;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    /// The sandbox died by the policy's doing, so the episode is scored.
    #[error("{message}")]
    Policy { end_reason: &'static str, message: String },
    /// The request could not be carried out, and the sandbox lives on.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Loss {
    pub(crate) fn died(message: String) -> Self {
        Self::Policy { end_reason: "sandbox_died", message }
    }

    pub(crate) fn out_of_memory(message: String) -> Self {
        Self::Policy { end_reason: "out_of_memory", message }
    }

    pub(crate) fn out_of_disk(message: String) -> Self {
        Self::Policy { end_reason: "out_of_disk", message }
    }

    pub(crate) fn slot(message: String) -> Self {
        Self::Fault(Fault::Slot(message))
    }
}

impl From<Failure> for Loss {
    fn from(failure: Failure) -> Self {
        match failure.cause() {
            Cause::Guest | Cause::Interpreter => Self::slot(failure.message),
            Cause::Request => Self::Refused(failure.message),
            Cause::SandboxDied => Self::died(failure.message),
            Cause::OutOfMemory => Self::out_of_memory(failure.message),
            Cause::OutOfDisk => Self::out_of_disk(failure.message),
        }
    }
}
