//! Who is to blame when work cannot go on. The policy never is: what it does is a result.

use std::fmt::Display;

use rollfarm_proto::v1::{Outcome, Status};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The task's image does not exist or does not build.
    #[error("{0}")]
    Image(String),
    /// The task's files or set-up command failed.
    #[error("{0}")]
    Setup(String),
    /// The task asks for what its runtime or this worker does not offer.
    #[error("{0}")]
    Unsupported(String),
    /// A slot did not start, or died through no doing of the policy.
    #[error("{0}")]
    Slot(String),
    /// The warm interpreter died under a check.
    #[error("{0}")]
    Interpreter(String),
    /// The whole machine ran out of something under the episode.
    #[error("{0}")]
    Exhausted(String),
    /// Anything else that the farm is to blame for.
    #[error("{0}")]
    Internal(String),
}

impl Fault {
    /// Keeps an error's chain of causes in the message.
    pub fn internal(error: impl Display) -> Self {
        Self::Internal(format!("{error:#}"))
    }

    /// What a sandbox that was `starved` has lacked.
    pub(crate) const STARVED_OF: &str = "memory or processes";

    pub(crate) fn exhausted(lacking: &str) -> Self {
        Self::Exhausted(format!(
            "the worker's machine ran out of {lacking} under the episode; \
             lower `worker.max_episodes`, or raise `worker.reserve`"
        ))
    }
}

impl From<Fault> for Outcome {
    fn from(fault: Fault) -> Self {
        let (status, end_reason) = match fault {
            Fault::Image(_) => (Status::TaskError, "image_failed"),
            Fault::Setup(_) => (Status::TaskError, "setup_failed"),
            Fault::Unsupported(_) => (Status::TaskError, "unsupported"),
            Fault::Slot(_) => (Status::FarmError, "slot_lost"),
            Fault::Exhausted(_) => (Status::FarmError, "machine_exhausted"),
            Fault::Interpreter(_) | Fault::Internal(_) => (Status::FarmError, "internal"),
        };
        Self {
            status: status.into(),
            end_reason: end_reason.into(),
            error: fault.to_string(),
            ..Self::default()
        }
    }
}
