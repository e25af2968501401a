//! The farm's `Dispatch` service, with the worker's token on every call.

use anyhow::Context;
use futures::Stream;
use rollfarm_proto::worker::dispatch_client::DispatchClient;
use rollfarm_proto::worker::{FarmMessage, PipeInput, PipeOutput, WorkerMessage};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

/// The farm bounds what its clients send; this leaves room for what it adds.
const MAX_COMMAND: usize = 256 << 20;

/// The value of the `authorization` header.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Bearer {
    pub fn new(token: &str) -> anyhow::Result<Self> {
        let mut value = AsciiMetadataValue::try_from(format!("Bearer {token}"))
            .context("ROLLFARM_TOKEN has characters that cannot go in a header")?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

pub struct Client {
    dispatch: DispatchClient<Channel>,
    bearer: Option<Bearer>,
}

impl Client {
    pub fn new(channel: Channel, bearer: Option<Bearer>) -> Self {
        Self {
            dispatch: DispatchClient::new(channel).max_decoding_message_size(MAX_COMMAND),
            bearer,
        }
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(Bearer(value)) = &self.bearer {
            request.metadata_mut().insert("authorization", value.clone());
        }
        request
    }

    pub async fn join(
        &self,
        messages: impl Stream<Item = WorkerMessage> + Send + 'static,
    ) -> Result<Streaming<FarmMessage>, Status> {
        Ok(self.dispatch.clone().join(self.request(messages)).await?.into_inner())
    }

    pub async fn pipe(
        &self,
        output: impl Stream<Item = PipeOutput> + Send + 'static,
    ) -> Result<Streaming<PipeInput>, Status> {
        Ok(self.dispatch.clone().pipe(self.request(output)).await?.into_inner())
    }
}
