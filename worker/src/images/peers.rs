//! Images that come from other workers, and go to them.
//!
//! An image travels as its record and those of its layers that the store lacks. A layer keeps its
//! digest, though it is packed anew: workers trust each other, and the compression has a checksum.

use std::io::{self, BufWriter};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use oci_client::Reference;
use rollfarm_guest::layer;
use rollfarm_proto::worker::{Located, Wanted};
use tokio::io::AsyncRead;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::catalog::{Key, Record, Source};
use super::intake::CHUNK;
use super::source::docker;
use super::{Image, Layer, Store, blocking, locked};
use crate::fault::Fault;

/// The quickest: a network between workers is seldom slower than this packs.
const COMPRESSION_LEVEL: i32 = 1;

/// The way to the other workers of a farm.
pub trait Peers: Send + Sync {
    fn locate(&self, wanted: Wanted) -> BoxFuture<'_, Result<Option<Located>, Fault>>;

    /// What [`Store::packed_layer`] gives on the holder.
    fn layer(&self, holder: u64, digest: String) -> BoxStream<'static, io::Result<Bytes>>;
}

impl Store {
    pub(crate) fn set_peers(&self, peers: Arc<dyn Peers>) {
        *locked(&self.0.peers) = Some(peers);
    }

    pub(crate) async fn locate(&self, wanted: Wanted) -> Result<Option<Located>, Fault> {
        let Some(peers) = locked(&self.0.peers).clone() else { return Ok(None) };
        peers.locate(wanted).await
    }

    /// What another worker may copy under this name. Nothing is pulled for it.
    pub(crate) async fn lend(&self, name: &str) -> Result<Option<Arc<Image>>, Fault> {
        // Not through `named`, which may be waiting for the very search that has come here.
        if name.parse::<Reference>().is_ok()
            && let Ok(Some(found)) = docker::inspect(name).await
        {
            return self.take_from_docker(name, &found).await.map(Some);
        }
        self.load(&Key::named(name)).await
    }

    pub(crate) async fn lend_build(&self, digest: &str) -> Result<Option<Arc<Image>>, Fault> {
        self.load(&Key::new("build", digest)).await
    }

    /// A layer as a compressed tar archive. One that is cut short fails to unpack.
    pub(crate) async fn packed_layer(
        &self,
        digest: String,
    ) -> Result<Option<impl AsyncRead + use<>>, Fault> {
        let Some(layer) = self.on_disk(move |store| store.0.layers.get(&digest)).await? else {
            return Ok(None);
        };
        let (reader, writer) = tokio::io::duplex(CHUNK);
        let (paths, writer) = ([self.0.layers.path(&layer)], SyncIoBridge::new(writer));
        let pack = move || {
            let mut packed = zstd::Encoder::new(writer, COMPRESSION_LEVEL)?;
            packed.include_checksum(true)?;
            layer::pack(&paths, BufWriter::with_capacity(CHUNK, &mut packed))?;
            packed.finish().map(drop)
        };
        tokio::task::spawn_blocking(move || {
            if let Err(error) = pack() {
                tracing::warn!("cannot send layer {layer:?} to another worker: {error}");
            }
        });
        Ok(Some(reader))
    }

    pub(crate) async fn copy_derived(
        &self,
        name: &str,
        from: &Located,
    ) -> Result<Arc<Image>, Fault> {
        let key = Key::new("derived", name);
        let _filling = self.lock(&key.claim()).await?;
        self.copy_image(key, from).await
    }

    /// Copies an image, unless the store has the same by now. The caller holds the key's lock.
    pub(super) async fn copy_image(&self, key: Key, from: &Located) -> Result<Arc<Image>, Fault> {
        let mut record = record_of(from)?;
        if let Some(image) = self.load(&key).await?.filter(|image| image.digest == record.digest) {
            return Ok(image);
        }
        if matches!(record.source, Source::Docker | Source::Import | Source::Build) {
            record.source = Source::Worker;
        }
        let grafts = self.0.host.all_grafts();
        if let Some(lacking) = record.grafts.iter().find(|path| !grafts.contains(path)) {
            let message = format!("it lies on {lacking} of another worker, and this one has none");
            return Err(Fault::Internal(message));
        }
        tracing::info!(image = record.name, "copying an image from another worker");
        let _transfer = self.0.transfers.acquire().await;
        let mut layers = Vec::new();
        for digest in &record.layers {
            // Whatever went wrong, it was not the task's doing.
            let failed = |fault| Fault::Internal(format!("cannot copy it from a worker: {fault}"));
            layers.push(self.copy_layer(from.holder, digest.clone()).await.map_err(failed)?);
        }
        let store = self.clone();
        let image = blocking(move || store.put(key, record, layers)).await?;
        self.tidy_soon();
        self.evict().await;
        Ok(image)
    }

    async fn copy_layer(&self, holder: u64, digest: String) -> Result<Layer, Fault> {
        let wanted = digest.clone();
        if let Some(layer) = self.on_disk(move |store| store.0.layers.get(&wanted)).await? {
            return Ok(layer);
        }
        let peers = locked(&self.0.peers).clone().ok_or_else(|| Fault::internal("no farm"))?;
        let packed = SyncIoBridge::new(StreamReader::new(peers.layer(holder, digest.clone())));
        let store = self.clone();
        blocking(move || store.take_layer_as(packed, Some(digest))).await
    }
}

impl Image {
    /// What another worker needs in order to copy it.
    pub(crate) fn located(&self) -> Located {
        let image = serde_json::to_vec(&self.record).unwrap_or_default().into();
        Located { image, copy: self.record.source == Source::Worker, ..Located::default() }
    }
}

fn record_of(located: &Located) -> Result<Record, Fault> {
    let record = serde_json::from_slice::<Record>(&located.image).ok();
    let record = record.filter(|record| record.added <= record.layers.len());
    record.ok_or_else(|| Fault::internal("another worker's record of it is damaged"))
}
