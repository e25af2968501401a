//! Copies of layers with their real owners, for the slots of a worker that has Docker but is not
//! root. A container that runs the guest makes and removes them.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use bollard::Docker;
use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, RemoveContainerOptions, StartContainerOptions,
};
use futures::{StreamExt, TryStreamExt};
use rollfarm_guest::layer;
use tokio::io::{AsyncRead, AsyncWriteExt};

use super::export::LABEL;
use super::intake::CHUNK;
use super::layers::{Layer, Note};
use super::{Image, Store};
use crate::daemon;
use crate::fault::Fault;

/// To own, mark and remove any file. `SYS_ADMIN` is for `trusted.overlay.opaque`.
const CAPABILITIES: [&str; 7] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP", "SYS_ADMIN"];
const TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_OUTPUT: usize = 4096;

impl Store {
    /// Like [`Image::layer_names`], for a guest that is root on the host.
    pub async fn with_owners(&self, image: &Image) -> Result<Vec<String>, Fault> {
        if rustix::process::geteuid().is_root() {
            return Ok(image.layer_names());
        }
        if image.has_owners.get().is_none() {
            let copies: Vec<_> = image.layers.iter().map(|layer| self.copy(layer)).collect();
            futures::future::try_join_all(copies).await?;
            let _ = image.has_owners.set(());
        }
        Ok(image.layer_names().iter().map(|name| copy_name(name)).collect())
    }

    async fn copy(&self, layer: &Layer) -> Result<(), Fault> {
        let name = copy_name(layer.name());
        let _copying = self.lock(&format!("copy {name}")).await?;
        if self.0.layers.note(&name).map_err(|error| self.disk_fault(error))?.is_some() {
            return Ok(());
        }
        let _transfer = self.0.transfers.acquire().await;
        let source = [self.0.layers.path(layer)];
        let packed = self.on_disk(move |store| {
            let mut archive = tempfile::tempfile_in(&store.0.layers.tmp)?;
            layer::pack(&source, BufWriter::with_capacity(CHUNK, &archive))?;
            std::io::Seek::rewind(&mut archive)?;
            Ok::<(File, _), _>((archive, store.0.layers.scratch()?))
        });
        let (archive, scratch) = packed.await?;
        self.run_as_root("unpack-layer", &scratch.path, tokio::fs::File::from(archive)).await?;
        let layer = layer.clone();
        let placed = self.on_disk(move |store| {
            let note = Note { digest: layer.digest().into(), bytes: layer.bytes() };
            let scratch = scratch;
            store.0.layers.place(&name, &scratch.path, &note)
        });
        placed.await?;
        self.tidy_soon();
        Ok(())
    }

    /// Removes a folder in `tmp`.
    pub(super) async fn remove_as_root(&self, folder: &str) -> Result<(), Fault> {
        self.run_as_root("remove-tree", &self.0.layers.tmp.join(folder), tokio::io::empty()).await
    }

    async fn run_as_root(
        &self,
        command: &str,
        folder: &Path,
        input: impl AsyncRead + Unpin,
    ) -> Result<(), Fault> {
        let ran = async {
            let docker = daemon::connect().await?;
            let body = self.container(daemon::guest_image(&docker).await?, command, folder);
            let id = docker.create_container(None::<CreateContainerOptions>, body).await?.id;
            let ran = tokio::time::timeout(TIMEOUT, run(&docker, &id, input)).await;
            // It removes itself, unless it never started.
            let force = RemoveContainerOptions { force: true, ..Default::default() };
            let _ = docker.remove_container(&id, Some(force)).await;
            ran.context("it took too long")?
        };
        let failed = || format!("{command} {} failed in a container", folder.display());
        ran.await.with_context(failed).map_err(Fault::internal)
    }

    fn container(&self, image: String, command: &str, folder: &Path) -> ContainerCreateBody {
        let inside = Path::new("/tmp").join(folder.file_name().unwrap_or_default());
        let tmp = Mount {
            typ: Some(MountType::BIND),
            source: Some(self.0.layers.tmp.to_string_lossy().into()),
            target: Some("/tmp".into()),
            ..Default::default()
        };
        ContainerCreateBody {
            image: Some(image),
            cmd: Some(vec!["/guest".into(), command.into(), inside.to_string_lossy().into()]),
            labels: Some([(LABEL.into(), self.0.dir.to_string_lossy().into())].into()),
            open_stdin: Some(true),
            stdin_once: Some(true),
            attach_stdin: Some(true),
            host_config: Some(HostConfig {
                mounts: Some(vec![tmp]),
                auto_remove: Some(true),
                network_mode: Some("none".into()),
                readonly_rootfs: Some(true),
                cap_drop: Some(vec!["ALL".into()]),
                cap_add: Some(CAPABILITIES.map(Into::into).into()),
                security_opt: Some(vec!["no-new-privileges".into(), "label=disable".into()]),
                userns_mode: Some("host".into()),
                ..Default::default()
            }),
            ..Default::default()
        }
    }
}

fn copy_name(layer: &str) -> String {
    format!("{layer}o")
}

async fn run(docker: &Docker, id: &str, mut input: impl AsyncRead + Unpin) -> anyhow::Result<()> {
    let streams = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let mut attached = docker.attach_container(id, Some(streams)).await?;
    let until = bollard::query_parameters::WaitContainerOptions { condition: "removed".into() };
    let mut exit = docker.wait_container(id, Some(until)).boxed();
    let work = async {
        docker.start_container(id, None::<StartContainerOptions>).await?;
        // If the guest stops reading, its exit code and its message say why.
        let mut input = tokio::io::BufReader::with_capacity(CHUNK, &mut input);
        let _ = tokio::io::copy_buf(&mut input, &mut attached.input).await;
        let _ = attached.input.shutdown().await;
        let mut message = Vec::new();
        while let Ok(Some(output)) = attached.output.try_next().await {
            message.extend(output.into_bytes().iter().take(MAX_OUTPUT - message.len()));
        }
        anyhow::Ok(String::from_utf8_lossy(&message).trim().to_owned())
    };
    // The wait is sent first, since a container that has removed itself has no exit code.
    match futures::try_join!(async { anyhow::Ok(exit.next().await) }, work)? {
        (Some(Ok(_)), _) => Ok(()),
        (Some(Err(error)), message) if message.is_empty() => Err(error.into()),
        (_, message) => bail!("{message}"),
    }
}
