//! Removes the containers of a worker that is gone, and the files that only root can delete.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use bollard::Docker;
use bollard::models::ContainerSummary;
use bollard::query_parameters::ListContainersOptions;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Container, MARKER, Plan, STATE_DIR_LABEL, STATE_ID_LABEL, WORKER_LABEL};
use crate::daemon;
use crate::state::Home;

const REMOVALS_AT_ONCE: usize = 8;
const REMOVE_TREE_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn sweep(home: &Home) -> anyhow::Result<()> {
    let marker = home.dir().join(MARKER);
    if !marker.exists() {
        return Ok(());
    }
    let docker = daemon::connect().await?;
    remove_all(&docker, list(&docker, vec![format!("{WORKER_LABEL}={}", home.id())]).await?)
        .await?;
    Ok(std::fs::remove_file(marker)?)
}

/// Docker may finish making a container after the worker that asked for it has died and been swept.
pub(super) async fn remove_orphans(docker: &Docker, home: &Home) -> anyhow::Result<()> {
    let labels = vec![
        format!("{STATE_DIR_LABEL}={}", home.state_dir().to_string_lossy()),
        format!("{STATE_ID_LABEL}={}", home.state_identity()?),
    ];
    let mut containers = list(docker, labels).await?;
    containers.retain(|container| {
        let worker = container.labels.as_ref().and_then(|labels| labels.get(WORKER_LABEL));
        worker.is_some_and(|id| !home.has_neighbour(id))
    });
    remove_all(docker, containers).await
}

async fn list(docker: &Docker, labels: Vec<String>) -> anyhow::Result<Vec<ContainerSummary>> {
    let filters = Some(HashMap::from([("label".into(), labels)]));
    let options = ListContainersOptions { all: true, filters, ..Default::default() };
    docker.list_containers(Some(options)).await.context("Docker cannot list its containers")
}

async fn remove_all(docker: &Docker, containers: Vec<ContainerSummary>) -> anyhow::Result<()> {
    let ids: Vec<_> = containers.into_iter().filter_map(|container| container.id).collect();
    super::thaw(ids.clone()).await;
    let remove = |id| async move { Container::named(docker, id).remove().await };
    stream::iter(ids).map(Ok).try_for_each_concurrent(REMOVALS_AT_ONCE, remove).await
}

/// Removes `dir/name` from a container, for a worker that has Docker but is not root.
pub async fn remove_as_root(home: &Home, dir: &Path, name: &str) -> anyhow::Result<()> {
    let docker = daemon::connect().await?;
    let command = ["/guest", "remove-tree", &format!("/dir/{name}")];
    let mut plan = Plan::hardened(home, &command, &["DAC_OVERRIDE", "FOWNER"]);
    plan.body.image = Some(daemon::guest_image(&docker).await?);
    plan.bind_writable(dir, "/dir");
    plan.security_option("label=disable".into());
    let container = Container::new(&docker, home, format!("sweep-{:x}", rand::random::<u32>()));
    let run = async {
        container.create(&plan).await?;
        container.attach_stderr().await?;
        container.start(&plan).await?;
        container.exited().await;
        if dir.join(name).exists() {
            let event = format!("cannot remove {}", dir.join(name).display());
            anyhow::bail!(container.words.explain(&event).await);
        }
        Ok(())
    };
    container.or_remove(REMOVE_TREE_TIMEOUT, run).await?;
    container.remove().await
}
