//! An episode that a connection holds. It goes through the gRPC service, and so through its checks.

use std::sync::Arc;

use bytes::Bytes;
use rollfarm_proto::v1::farm_server::Farm as _;
use rollfarm_proto::v1::open_episode_request::Source;
use rollfarm_proto::v1::{self, Action, Observation, Outcome, action, step_response};
use tokio_util::task::AbortOnDropHandle;
use tonic::Request;

use super::Problem;
use crate::api::Service;
use crate::episodes::Farm;
use crate::record::status_name;
use crate::scheduler::Client;

const RENEWALS_PER_LEASE: u32 = 4;

#[derive(Clone)]
pub struct Api {
    service: Arc<Service>,
    client: Client,
}

impl Api {
    pub fn new(farm: Arc<Farm>, client: Client) -> Self {
        Self { service: Arc::new(Service { farm }), client }
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.client.clone());
        request
    }

    pub async fn max_limits(&self) -> Result<v1::Limits, Problem> {
        let described = self.service.describe(self.request(v1::DescribeRequest {})).await?;
        Ok(described.into_inner().max_limits.unwrap_or_default())
    }

    pub async fn open(
        &self,
        task: v1::Task,
        options: v1::EpisodeOptions,
    ) -> Result<Sandbox, Problem> {
        let (source, options) = (Some(Source::Task(task)), Some(options));
        let request = self.request(v1::OpenEpisodeRequest { source, options, ..<_>::default() });
        let opened = self.service.open_episode(request).await?.into_inner();
        if let Some(outcome) = &opened.outcome {
            return Err(ended(outcome));
        }
        let (api, id) = (self.clone(), opened.episode_id);
        let renewing = tokio::spawn(self.clone().keep_renewing(id.clone()));
        Ok(Sandbox { api, id, _renewing: AbortOnDropHandle::new(renewing) })
    }

    async fn keep_renewing(self, id: String) {
        let (farm, Ok(id)) = (&self.service.farm, id.parse()) else { return };
        while farm.renew((&self.client, id)) {
            tokio::time::sleep(farm.config.farm.lease / RENEWALS_PER_LEASE).await;
        }
    }
}

pub struct Sandbox {
    api: Api,
    pub id: String,
    _renewing: AbortOnDropHandle<()>,
}

impl Sandbox {
    /// The inner error is the limit that the episode has reached.
    pub async fn step(
        &self,
        kind: action::Kind,
        input: Bytes,
    ) -> Result<Result<Observation, String>, Problem> {
        let (episode_id, action) = (self.id.clone(), Some(Action { kind: Some(kind) }));
        let request =
            self.api.request(v1::StepRequest { episode_id, action, input, ..<_>::default() });
        match self.api.service.step(request).await?.into_inner().result {
            Some(step_response::Result::Observation(observation)) => Ok(Ok(observation)),
            Some(step_response::Result::LimitReached(limit)) => Ok(Err(limit)),
            Some(step_response::Result::Outcome(outcome)) => Err(ended(&outcome)),
            None => Err(Problem::failed("the step has no result")),
        }
    }

    pub async fn verify(&self) -> Result<Outcome, Problem> {
        let request = self.api.request(v1::VerifyRequest { episode_id: self.id.clone() });
        Ok(self.api.service.verify(request).await?.into_inner().outcome.unwrap_or_default())
    }

    pub async fn close(&self) {
        let request = v1::CloseEpisodeRequest { episode_id: self.id.clone(), cancel: false };
        // What this cannot end, the lease does.
        let _ = self.api.service.close_episode(self.api.request(request)).await;
    }
}

/// An error, since callers of OpenEnv tend to read a missing reward as 0.
pub fn ended(outcome: &Outcome) -> Problem {
    let (status, Outcome { end_reason, error, .. }) = (status_name(outcome.status()), outcome);
    let message = format!("the episode has ended as {status} ({end_reason}) {error}");
    Problem { code: "SESSION_ERROR", message: message.trim_end().into() }
}
