//! Keeps a snapshot from weakening the isolation that was asked for. The farm checks a task
//! itself, but cannot see into a snapshot.

use rollfarm_proto::worker::Isolation;

use crate::snapshot::Record;

/// The error says why an episode with this isolation may not start from the snapshot.
pub fn check(record: &Record, isolation: &Isolation) -> Result<(), String> {
    if record.untrusted && !isolation.untrusted {
        return Err(
            "the snapshot was taken of an untrusted episode; open it with `untrusted` too".into()
        );
    }
    let verifier = record.task.verifier.as_ref().map_or("", |verifier| &verifier.runtime);
    if !verifier.is_empty() && !isolation.runtimes.iter().any(|name| name == verifier) {
        return Err(format!(
            "the snapshot's task is graded on `{verifier}`, and this episode may use only {}",
            isolation.runtimes.join(", ")
        ));
    }
    Ok(())
}
