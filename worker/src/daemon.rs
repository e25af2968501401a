//! The Docker daemon, as both the image store and the runtimes use it.

use std::error::Error as _;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::query_parameters::CreateImageOptions;
use futures::TryStreamExt;
use sha2::{Digest, Sha256};
use tokio::sync::{Mutex, OnceCell};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// This machine, or this user, has no Docker.
    #[error("{0}")]
    Absent(String),
    /// There is a Docker, and it does not answer.
    #[error("{0}")]
    Failed(String),
}

/// The daemon's address, which the `docker` program must be given too.
pub fn host() -> String {
    let host = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
    host.unwrap_or_else(|| "unix:///var/run/docker.sock".into())
}

/// A client that speaks the daemon's version. Only the first success costs a round trip.
pub async fn connect() -> Result<Docker, Error> {
    static DOCKER: OnceCell<Docker> = OnceCell::const_new();
    DOCKER.get_or_try_init(negotiate).await.cloned()
}

async fn negotiate() -> Result<Docker, Error> {
    let host = host();
    let docker = Docker::connect_with_host(&host).map_err(|error| {
        Error::Absent(format!(
            "there is no Docker at {host} ({error}); install and start it, or set DOCKER_HOST"
        ))
    })?;
    match tokio::time::timeout(CONNECT_TIMEOUT, docker.negotiate_version()).await {
        Ok(Ok(docker)) => Ok(docker),
        Ok(Err(error)) if is_denied(&error) => Err(Error::Absent(format!(
            "this user may not use Docker at {host}; add it to the `docker` group and log in again"
        ))),
        Ok(Err(error)) => {
            Err(Error::Failed(format!("Docker at {host} does not answer ({error}); start it")))
        }
        Err(_) => Err(Error::Failed(format!("Docker at {host} hangs; see its log"))),
    }
}

fn is_denied(error: &ApiError) -> bool {
    std::iter::successors(error.source(), |&cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
}

pub fn is_not_found(error: &ApiError) -> bool {
    matches!(error, ApiError::DockerResponseServerError { status_code: 404, .. })
}

/// An image that holds only `/guest` and an empty `/tmp`. It is made once for each build of the
/// guest, and shared by all workers.
pub async fn guest_image(docker: &Docker) -> anyhow::Result<String> {
    const REPOSITORY: &str = "rollfarm-guest";
    static TAG: LazyLock<String> =
        LazyLock::new(|| hex::encode(&Sha256::digest(crate::GUEST)[..8]));
    static MAKING: Mutex<()> = Mutex::const_new(());

    let name = format!("{REPOSITORY}:{}", *TAG);
    let _making = MAKING.lock().await;
    match docker.inspect_image(&name).await {
        Err(error) if is_not_found(&error) => {}
        found => return found.map(|_| name).context("cannot ask Docker for the guest's image"),
    }
    let options = CreateImageOptions {
        from_src: Some("-".into()),
        repo: Some(REPOSITORY.into()),
        tag: Some(TAG.clone()),
        changes: vec![format!("LABEL rollfarm.guest={}", *TAG)],
        ..Default::default()
    };
    let root = bollard::body_full(guest_root()?.into());
    let progress = docker.create_image(Some(options), Some(root), None);
    progress.try_collect::<Vec<_>>().await.context("cannot give Docker the guest's image")?;
    Ok(name)
}

fn guest_root() -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, kind, mode, content) in [
        ("guest", tar::EntryType::Regular, 0o755, crate::GUEST),
        ("tmp", tar::EntryType::Directory, 0o1777, &[]),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content)?;
    }
    archive.into_inner()
}
