//! Images from a registry, with no Docker.

use std::error::Error as _;
use std::io::{self, Seek};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::OciDescriptor;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::credentials;
use super::oci::{self, ImageConfig};
use crate::fault::Fault;
use crate::images::image::Parts;
use crate::images::intake::CHUNK;
use crate::images::{Config, Layer, Store, blocking};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Of silence, not of a whole download.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const LAYERS_AT_ONCE: usize = 3;
const MAX_CONFIG: u64 = 16 << 20;
const RETRIES: usize = 3;
const FIRST_RETRY_AFTER: Duration = Duration::from_millis(250);
/// Where Docker keeps the authorities of private registries.
const CERTIFICATES: &str = "/etc/docker/certs.d";

pub(in crate::images) async fn fetch(store: &Store, reference: &Reference) -> Result<Parts, Fault> {
    let _transfer = store.0.transfers.acquire().await;
    let auth = credentials::find(reference.registry()).await?;
    let config = client_config(reference.resolve_registry(), &store.0.config);
    let client = blocking(move || Client::try_from(config).map_err(blame)).await?;
    let (manifest, _) = retried(|| async {
        // Left to itself, the client takes an outage of the token server for a refusal.
        client.auth(reference, &auth, RegistryOperation::Pull).await.map_err(blame)?;
        client.pull_image_manifest(reference, &auth).await.map_err(blame)
    })
    .await?;
    let pull = Pull { store, client: &client, reference };
    let json = retried(|| pull.download(&manifest.config, MAX_CONFIG, Vec::new())).await?;
    let config = ImageConfig::parse(&json, manifest.layers.len())?;
    let blobs = manifest.layers.iter().zip(config.diff_ids());
    let layers: Vec<_> = blobs.rev().map(|(blob, diff_id)| pull.layer(blob, diff_id)).collect();
    let layers = futures::stream::iter(layers).buffered(LAYERS_AT_ONCE).try_collect().await?;
    let digest = crate::images::sha256(json);
    Ok(Parts { digest, layers, settings: config.settings(), grafts: Vec::new() })
}

struct Pull<'a> {
    store: &'a Store,
    client: &'a Client,
    reference: &'a Reference,
}

impl Pull<'_> {
    async fn layer(&self, blob: &OciDescriptor, diff_id: &str) -> Result<Layer, Fault> {
        let store = self.store;
        // Images that are pulled together often share their largest layers.
        let _pulling = store.lock(&format!("pull {diff_id}")).await?;
        let wanted = diff_id.to_owned();
        if let Some(layer) = store.on_disk(move |store| store.0.layers.get(&wanted)).await? {
            return Ok(layer);
        }
        let file = retried(|| async {
            let file =
                tempfile::tempfile_in(&store.0.layers.tmp).map_err(|e| store.disk_fault(e))?;
            let file = tokio::io::BufWriter::with_capacity(CHUNK, tokio::fs::File::from(file));
            self.download(blob, store.0.config.max_layer_size.as_u64(), file).await
        });
        let (mut file, store) = (file.await?.into_inner().into_std().await, store.clone());
        let layer = blocking(move || {
            file.rewind().map_err(|error| store.disk_fault(error))?;
            store.take_layer(file)
        });
        oci::verify(layer.await?, diff_id)
    }

    /// The stream fails at its end unless the blob has the digest that it was asked for by.
    async fn download<W>(&self, blob: &OciDescriptor, limit: u64, mut out: W) -> Result<W, Fault>
    where
        W: AsyncWrite + Unpin,
    {
        // By digest alone: a manifest's `urls` could send the worker anywhere.
        let digest = blob.digest.as_str();
        if digest.split_once(':').is_none_or(|(_, hex)| hex::decode(hex).is_err()) {
            return Err(Fault::Image(format!("its manifest has the bad digest {digest:?}")));
        }
        let download = self.client.pull_blob_stream(self.reference, digest);
        let mut chunks = download.await.map_err(blame)?.stream;
        let broke = |error: io::Error| Fault::Internal(format!("downloading {digest}: {error}"));
        let mut length = 0;
        while let Some(chunk) = chunks.try_next().await.map_err(broke)? {
            length += chunk.len() as u64;
            if length > limit {
                let advice = "raise images.max_layer_size if it is a layer";
                return Err(Fault::Image(format!("{digest} is over {limit} bytes; {advice}")));
            }
            out.write_all(&chunk).await.map_err(|error| self.store.disk_fault(error))?;
        }
        out.flush().await.map_err(|error| self.store.disk_fault(error))?;
        Ok(out)
    }
}

async fn retried<T, F>(attempt: impl FnMut() -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    let pauses =
        ExponentialBuilder::new().with_min_delay(FIRST_RETRY_AFTER).with_max_times(RETRIES);
    attempt.retry(pauses).when(|fault| matches!(fault, Fault::Internal(_))).await
}

fn client_config(registry: &str, config: &Config) -> ClientConfig {
    let authorities = authorities(&Path::new(CERTIFICATES).join(registry));
    let is_local = is_loopback(registry);
    let is_plain = (is_local && authorities.is_empty())
        || config.insecure_registries.iter().any(|listed| listed == registry);
    ClientConfig {
        protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
        extra_root_certificates: authorities,
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        // The client can be kept from the environment's proxy only by giving it one of our own,
        // which is then not used either.
        http_proxy: is_local.then(|| format!("http://{registry}")),
        no_proxy: is_local.then(|| "localhost,127.0.0.0/8,*".into()),
        user_agent: concat!("rollfarm/", env!("CARGO_PKG_VERSION")),
        ..Default::default()
    }
}

fn authorities(folder: &Path) -> Vec<Certificate> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "crt"))
        .flat_map(std::fs::read)
        .map(|data| Certificate { encoding: CertificateEncoding::Pem, data })
        .collect()
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// The image is to blame only if the registry has said so. Many registries answer for an image that
/// does not exist as they do for one that is private.
fn blame(error: OciDistributionError) -> Fault {
    use OciDistributionError as Error;
    let refused = || {
        Fault::Image(
            "the registry lacks it, or refuses it to this user; check the name, or `docker login`"
                .into(),
        )
    };
    let absent = || Fault::Image("the registry lacks it; check the name and the tag".into());
    match &error {
        Error::UnauthorizedError { .. } | Error::ServerError { code: 401 | 403, .. } => refused(),
        Error::AuthenticationFailure(reason)
            if ["denied", "unauthorized", "unknown", "incorrect"]
                .iter()
                .any(|word| reason.to_lowercase().contains(word)) =>
        {
            refused()
        }
        Error::ServerError { code: 404, .. } => absent(),
        Error::RegistryError { envelope, .. } => match envelope.errors.first().map(|e| &e.code) {
            Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => refused(),
            Some(OciErrorCode::Toomanyrequests) | None => outage(&error),
            Some(_) => absent(),
        },
        Error::RequestError(request) if request.status().is_some_and(|status| status == 404) => {
            Fault::Image("the registry lacks one of its layers; push it again".into())
        }
        Error::ImageManifestNotFoundError(_) => {
            Fault::Image(format!("the registry has it, but not for linux/{}", oci::architecture()))
        }
        Error::ManifestParsingError(_)
        | Error::UnsupportedMediaTypeError(_)
        | Error::UnsupportedSchemaVersionError(_) => {
            Fault::Image(format!("it is not an image that can be used: {error}"))
        }
        _ => outage(&error),
    }
}

fn outage(error: &OciDistributionError) -> Fault {
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    let message: String = format!("{error}{cause}").chars().take(500).collect();
    Fault::Internal(format!("the registry failed: {}", message.replace(char::is_control, " ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_listed_registries_get_plain_http() {
        let config =
            Config { insecure_registries: vec!["lan.test:5000".into()], ..Config::default() };
        let is_plain = |registry| client_config(registry, &config).protocol == ClientProtocol::Http;
        for registry in ["localhost", "localhost:5000", "127.0.0.9:80", "lan.test:5000"] {
            assert!(is_plain(registry), "{registry}");
        }
        for registry in ["lan.test", "localhost.test", "127.0.0.1.test:5000", "10.0.0.1:5000"] {
            assert!(!is_plain(registry), "{registry}");
        }
    }
}
