//! Sends answers, and attempts that do nothing, through one `Grade` stream.

use std::sync::Arc;

use anyhow::Context;
use futures::StreamExt;
use rollfarm_proto::v1::{EpisodeOptions, GradeRequest};
use tokio_util::sync::CancellationToken;

use super::{Attempt, Finished, Rollout};
use crate::cli::client::{refusal, request_id};

impl Rollout<'_> {
    pub(super) async fn grade(
        &self,
        attempts: Arc<[Attempt]>,
        stop: &CancellationToken,
        report: &impl Fn(Finished),
    ) -> anyhow::Result<()> {
        if attempts.is_empty() {
            return Ok(());
        }
        let prefix = request_id();
        let request = {
            let (attempts, tasks) = (attempts.clone(), self.tasks.clone());
            let (options, prefix) = (self.options.clone(), prefix.clone());
            move |index: usize| {
                let attempt = &attempts[index];
                GradeRequest {
                    request_id: format!("{prefix}{index}"),
                    task: Some(tasks[attempt.task].clone()),
                    answer: attempt.policy.answer(),
                    options: Some(EpisodeOptions { attempt: attempt.number, ..options.clone() }),
                }
            }
        };
        // The transport sends requests on a task of its own, which dropping the call does not stop.
        let requests = futures::stream::iter(0..attempts.len())
            .map(request)
            .take_until(stop.clone().cancelled_owned());
        let mut responses = self.client.api().grade(requests).await.map_err(refusal)?.into_inner();
        for _ in 0..attempts.len() {
            let response = responses.message().await.map_err(refusal)?;
            let response =
                response.context("the farm stopped before it had graded every answer")?;
            let index = response.request_id.strip_prefix(&prefix).and_then(|id| id.parse().ok());
            let (attempt, outcome) = (index.and_then(|index: usize| attempts.get(index)))
                .zip(response.outcome)
                .context("the farm answered a request that was not made")?;
            report(Finished { attempt, outcome, last_step: None });
        }
        Ok(())
    }
}
