//! The worker's end of the stream. It trusts nothing that the guest sends.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use prost::Message;
use rollfarm_proto::guest::{Reply, Request, reply, request};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::SetOnce;

use super::Error;
use super::endpoint::{Endpoint, Receiver, Sender};
use super::frame::{self, Kind, MAX_CHUNK, MAX_REQUEST, Reader};
use super::idle::Freezer;

/// A connection to a guest. It closes, which ends the guest, when it is dropped.
pub struct Link {
    endpoint: Endpoint,
    next_call: AtomicU32,
    /// Why the stream ended.
    closed: Arc<SetOnce<String>>,
}

impl Link {
    /// Takes over a stream, and drives it on a task of the current tokio runtime.
    pub fn new(
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
    ) -> Self {
        Self::start(reader, writer, None)
    }

    /// The same, for a guest in `PLACE_GVISOR`, which says when it has nothing to do. `set_frozen`
    /// is called then, and again before the next frame goes to it.
    pub fn freezing(
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
        set_frozen: impl Fn(bool) + Send + Sync + 'static,
    ) -> Self {
        Self::start(reader, writer, Some(Arc::new(Freezer::new(set_frozen))))
    }

    fn start(
        reader: impl AsyncRead + Unpin + Send + 'static,
        writer: impl AsyncWrite + Unpin + Send + 'static,
        freezer: Option<Arc<Freezer>>,
    ) -> Self {
        let (mut endpoint, queue) = Endpoint::new();
        endpoint.freezer = freezer;
        let closed = Arc::new(SetOnce::new());
        let link = Self {
            endpoint: endpoint.clone(),
            next_call: AtomicU32::new(1),
            closed: closed.clone(),
        };
        tokio::spawn(async move {
            let ended = tokio::select! {
                ended = read_all(reader, &endpoint) => ended,
                Err(error) = frame::write_all(writer, queue) => Err(error),
                _ = closed.wait() => Ok(()),
            };
            let reason = ended.map_or_else(|error| error.to_string(), |()| "it was closed".into());
            let _ = closed.set(reason);
            endpoint.close();
        });
        link
    }

    /// Starts a call. Calls reach the guest in the order in which they were made.
    pub fn call(&self, sandbox: u32, request: request::Kind) -> Result<Call, Error> {
        let payload = Request { kind: Some(request) }.encode_to_vec();
        if payload.len() > MAX_REQUEST {
            return Err(Error::TooLarge(payload.len()));
        }
        let (sender, receiver) = self.endpoint.open(sandbox, self.next_call.fetch_add(1, Relaxed));
        sender.signal(Kind::Request, payload.into());
        Ok(Call {
            input: Input { sender },
            output: Output { receiver, closed: self.closed.clone() },
        })
    }

    /// Makes a call that has no input or output, and waits for its reply.
    pub async fn ask(&self, sandbox: u32, request: request::Kind) -> Result<reply::Kind, Error> {
        self.call(sandbox, request)?.output.reply().await
    }

    /// Waits for the stream to end, and says why it did.
    pub async fn closed(&self) -> &str {
        self.closed.wait().await
    }

    pub fn is_closed(&self) -> bool {
        self.closed.initialized()
    }

    pub fn close(&self) {
        let _ = self.closed.set("the worker closed it".into());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

async fn read_all(stream: impl AsyncRead + Unpin, endpoint: &Endpoint) -> io::Result<()> {
    let mut reader = Reader::new(stream, MAX_CHUNK);
    while let Some(frame) = reader.next().await? {
        match (frame.kind, &endpoint.freezer) {
            (Kind::Idle, Some(freezer)) => freezer.heard(&frame),
            // What comes back undelivered was on its way when its call was dropped.
            _ => drop(endpoint.deliver(frame)?),
        }
    }
    Ok(())
}

/// A call in progress. Feed the input while reading the output, or both may stall.
pub struct Call {
    pub input: Input,
    pub output: Output,
}

/// The bytes going to the guest. Dropping it does not end them: [`Input::end`] does.
#[derive(Clone)]
pub struct Input {
    sender: Sender,
}

impl Input {
    /// Waits for room as needed. Fails once the call is over.
    pub async fn send(&self, data: Bytes) -> Result<(), Error> {
        if data.is_empty() {
            return Ok(());
        }
        self.sender.send(Kind::Input, data).await
    }

    pub async fn end(&self) -> Result<(), Error> {
        self.sender.send(Kind::EndOfInput, Bytes::new()).await
    }

    /// Stops the call's processes. The reply still comes.
    pub fn cancel(&self) {
        self.sender.signal(Kind::Cancel, Bytes::new());
    }
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Started,
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last event of a call.
    Reply(reply::Kind),
}

/// What comes back from the guest. Dropping it before the reply cancels the call.
pub struct Output {
    receiver: Receiver,
    closed: Arc<SetOnce<String>>,
}

impl Output {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, Error> {
        let Some(frame) = self.receiver.next().await else {
            return Err(self.closed.get().cloned().map_or(Error::Over, Error::Closed));
        };
        let event = match frame.kind {
            Kind::Started => Some(Event::Started),
            Kind::Stdout => Some(Event::Stdout(frame.payload)),
            Kind::Stderr => Some(Event::Stderr(frame.payload)),
            Kind::Reply => Reply::decode(frame.payload).ok().and_then(|r| r.kind).map(Event::Reply),
            _ => None,
        };
        event.ok_or_else(|| {
            let reason = "the guest broke the protocol";
            let _ = self.closed.set(reason.into());
            Error::Closed(reason.into())
        })
    }

    /// Waits for the reply, and drops any output before it.
    pub async fn reply(&mut self) -> Result<reply::Kind, Error> {
        loop {
            if let Event::Reply(reply) = self.next().await? {
                return Ok(reply);
            }
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.receiver.sender.close() {
            self.receiver.sender.signal(Kind::Cancel, Bytes::new());
        }
    }
}
