//! Refuses an annotation that a trainer could not use.

use rollfarm_proto::v1::Annotation;

use super::action::{json, text};

const MAX_VERSION_BYTES: usize = 256;

pub fn check(annotation: Option<Annotation>) -> Result<Annotation, String> {
    let annotation = annotation
        .filter(|annotation| *annotation != Annotation::default())
        .ok_or("annotation: it is empty")?;
    fields(&annotation).map_err(|problem| format!("annotation.{problem}"))?;
    Ok(annotation)
}

fn fields(annotation: &Annotation) -> Result<(), String> {
    let Annotation { messages, token_ids, logprobs, loss_mask, policy_version, metadata } =
        annotation;
    let tokens = token_ids.len();
    for (field, count) in [("logprobs", logprobs.len()), ("loss_mask", loss_mask.len())] {
        if count != 0 && count != tokens {
            return Err(format!(
                "{field}: it has {count} values for {tokens} token_ids; give one for each"
            ));
        }
    }
    if let Some(index) = logprobs.iter().position(|logprob| logprob.is_nan()) {
        return Err(format!("logprobs[{index}]: it is NaN; give 0 for a token that is masked"));
    }
    for (index, message) in messages.iter().enumerate() {
        if message.role.is_empty() {
            return Err(format!("messages[{index}].role: it is empty"));
        }
        json(format_args!("messages[{index}].extra"), &message.extra)?;
    }
    text("policy_version", policy_version, MAX_VERSION_BYTES)?;
    json("metadata", metadata)
}
