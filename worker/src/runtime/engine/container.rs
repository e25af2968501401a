//! One container, from its making to its removal.

use std::io;
use std::time::Duration;

use anyhow::{Context, ensure};
use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, ContainerInspectResponse};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, InspectContainerOptions, RemoveContainerOptions,
};
use futures::{StreamExt, future};
use rollfarm_guest::wire::Link;
use tokio_util::io::StreamReader;

use super::{Plan, inspection};
use crate::runtime::last_words::LastWords;
use crate::state::Home;

/// How long to wait for a removal that somebody else has begun.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
const REMOVE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Container {
    pub docker: Docker,
    pub name: String,
    pub words: LastWords,
}

impl Container {
    /// Names a container before it exists, so that it can be removed whatever becomes of `create`.
    pub fn new(docker: &Docker, home: &Home, suffix: impl std::fmt::Display) -> Self {
        Self::named(docker, format!("rollfarm-{}-{suffix}", home.id()))
    }

    pub(super) fn named(docker: &Docker, name: String) -> Self {
        Self { docker: docker.clone(), name, words: LastWords::default() }
    }

    pub async fn create(&self, plan: &Plan) -> anyhow::Result<()> {
        let options =
            CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
        let body =
            ContainerCreateBody { host_config: Some(plan.host.clone()), ..plan.body.clone() };
        let created = self.docker.create_container(Some(options), body).await;
        created.map(drop).context("Docker cannot make the container")
    }

    /// Collects its stderr in `words`.
    pub async fn attach_stderr(&self) -> anyhow::Result<()> {
        let options = AttachContainerOptions { stream: true, stderr: true, ..Default::default() };
        let attached = self.docker.attach_container(&self.name, Some(options)).await;
        let mut attached = attached.context("cannot attach to the container")?;
        let words = self.words.clone();
        tokio::spawn(async move {
            while let Some(Ok(output)) = attached.output.next().await {
                words.push(output.as_ref());
            }
            words.end();
        });
        Ok(())
    }

    /// Speaks to a guest on its stdin and stdout, and collects its stderr in `words`.
    pub async fn attach_link(&self) -> anyhow::Result<Link> {
        let options = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = self.docker.attach_container(&self.name, Some(options)).await;
        let attached = attached.context("cannot attach to the container")?;
        // Its stderr shares the stream, so all of it has been heard once the link closes.
        let words = self.words.clone();
        words.end();
        let stdout = attached.output.filter_map(move |output| {
            future::ready(match output {
                Ok(LogOutput::StdOut { message }) => Some(Ok(message)),
                Ok(other) => {
                    words.push(other.as_ref());
                    None
                }
                Err(error) => Some(Err(io::Error::other(error))),
            })
        });
        Ok(Link::new(StreamReader::new(stdout), attached.input))
    }

    /// Starts it, and fails unless it is all that `plan` asks. Only the guest has run by then.
    pub async fn start(&self, plan: &Plan) -> anyhow::Result<()> {
        let started = self.docker.start_container(&self.name, None).await;
        started.context("Docker cannot start the container")?;
        let found = self.inspect(false).await.context("cannot inspect the container")?;
        let faults = inspection::faults(plan, &found);
        ensure!(faults.is_empty(), "Docker did not apply every setting: {}", faults.join("; "));
        Ok(())
    }

    /// With `size`, Docker walks all that the container has written.
    pub async fn inspect(&self, size: bool) -> Result<ContainerInspectResponse, Error> {
        self.docker.inspect_container(&self.name, Some(InspectContainerOptions { size })).await
    }

    /// Waits until it no longer runs.
    pub async fn exited(&self) {
        self.docker.wait_container(&self.name, None).next().await;
    }

    /// Kills and removes it, if it exists.
    pub async fn remove(&self) -> anyhow::Result<()> {
        let deadline = tokio::time::Instant::now() + REMOVE_TIMEOUT;
        loop {
            let options = RemoveContainerOptions { force: true, v: true, link: false };
            match self.docker.remove_container(&self.name, Some(options)).await {
                Ok(()) | Err(Error::DockerResponseServerError { status_code: 404, .. }) => {
                    return Ok(());
                }
                Err(Error::DockerResponseServerError { status_code: 409, .. })
                    if tokio::time::Instant::now() < deadline =>
                {
                    tokio::time::sleep(REMOVE_INTERVAL).await;
                }
                Err(error) => {
                    return Err(error).context(format!("cannot remove container {}", self.name));
                }
            }
        }
    }

    /// Runs `launch`, and removes the container if that fails or takes too long.
    pub async fn or_remove<T>(
        &self,
        timeout: Duration,
        launch: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let late = || format!("no container within {}", humantime::format_duration(timeout));
        let launched = tokio::time::timeout(timeout, launch).await.with_context(late).flatten();
        if launched.is_err() {
            // If this fails too, the sweep finds it by its label.
            let _ = self.remove().await;
        }
        launched
    }
}
