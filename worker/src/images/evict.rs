//! Keeps the store under its size cap, and clears away what dead processes have left.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use rollfarm_guest::layer;

use super::catalog::{Key, Listed, Record, Source};
use super::claims::Lock;
use super::files::{DRAFT, names_in};
use super::layers::{self, Layer};
use super::{Store, image, locked};
use crate::fault::Fault;

/// From a change to the background pass that puts it on disk and evicts for it.
const TIDY_AFTER: Duration = Duration::from_secs(1);
/// A pass reads every record, so in a large store the next one waits this many times as long.
const REST_FACTOR: u32 = 50;
/// A draft that is this old has no writer.
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);

impl Store {
    /// Waits until the snapshots and images that cannot be fetched again are safe from a power cut.
    pub async fn flush(&self) {
        if self.0.must_sync.load(Relaxed) {
            self.sync().await;
        }
    }

    async fn sync(&self) {
        let _syncing = self.0.syncing.lock().await;
        let force = self.0.must_sync.swap(false, Relaxed);
        if let Err(fault) = self.on_disk(move |store| store.0.layers.sync(force)).await {
            self.0.must_sync.fetch_or(force, Relaxed);
            tracing::warn!("{fault}");
        }
    }

    pub(super) fn tidy_soon(&self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return;
        };
        if self.0.tidy_is_due.swap(true, Relaxed) {
            return;
        }
        let (store, rest) = (Arc::downgrade(&self.0), TIDY_AFTER.max(*locked(&self.0.rest)));
        runtime.spawn(async move {
            tokio::time::sleep(rest).await;
            if let Some(store) = store.upgrade().map(Store) {
                store.0.tidy_is_due.store(false, Relaxed);
                store.sync().await;
                store.evict().await;
            }
        });
    }

    /// Frees what is over the cap, and what no name refers to. What is in use is tried again later.
    pub async fn evict(&self) {
        match self.try_evict().await {
            Ok(true) => {}
            Ok(false) => self.tidy_soon(),
            Err(fault) => tracing::warn!("cannot evict images: {fault}"),
        }
    }

    async fn try_evict(&self) -> Result<bool, Fault> {
        let _evicting = self.lock("evict").await?;
        let pass = self.on_disk(|store| {
            let start = Instant::now();
            let is_done = store.discard_layers()?;
            *locked(&store.0.rest) = start.elapsed() * REST_FACTOR;
            Ok((is_done, store.sweep()?))
        });
        let (is_done, not_ours) = pass.await?;
        for folder in not_ours {
            self.remove_as_root(&folder).await?;
        }
        Ok(self.remove_from_docker().await? && is_done)
    }

    /// False if something has to wait until it is out of use.
    fn discard_layers(&self) -> io::Result<bool> {
        let folders = self.0.layers.sizes()?;
        let records = self.0.catalog.all()?;
        let cap = self.0.config.max_size.as_u64();
        let mut plan = Plan::new(&folders, &records, self.0.claims.empty_lock()?);
        if plan.total > cap || plan.users.values().any(|&users| users == 0) {
            self.0.answers.forget_images();
        }
        plan.doom_unused(folders.keys().map(|folder| layers::original(folder)))?;
        for Listed { key, record, .. } in &records {
            if plan.total <= cap {
                break;
            } else if !record.source.is_evictable() {
                continue;
            }
            let is_idle = plan.lock.try_add(&key.claim())?
                && plan.lock.try_add(&image::claim(&record.digest))?;
            plan.must_retry |= !is_idle;
            if is_idle && self.0.catalog.get(key)?.as_ref() == Some(record) {
                tracing::info!(image = record.name, "evicting an image");
                self.0.catalog.remove(key)?;
                plan.release(record)?;
            }
        }
        if !plan.doomed.is_empty() {
            // A record is written while its layers are pinned, so whichever was written before the
            // layers were locked is there by now.
            let records = self.0.catalog.all()?;
            let used: HashSet<_> = records.iter().flat_map(|each| names(&each.record)).collect();
            for folder in folders.keys() {
                let layer = layers::original(folder);
                if plan.doomed.contains(layer) && !used.contains(layer) {
                    self.0.layers.discard(folder)?;
                }
            }
        }
        Ok(!plan.must_retry)
    }

    /// Empties `tmp` of all that no live process is working on. Returns what only root can remove.
    fn sweep(&self) -> io::Result<Vec<String>> {
        let lock = self.0.claims.empty_lock()?;
        let mut not_ours = Vec::new();
        for name in names_in(&self.0.layers.tmp)? {
            let path = self.0.layers.tmp.join(&name);
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            let is_young = name.starts_with(DRAFT) && age().is_none_or(|age| age < DRAFT_LIFETIME);
            if !is_young && lock.try_add(&name)? {
                match layer::remove(&path) {
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                        not_ours.push(name)
                    }
                    removed => removed?,
                }
            }
        }
        Ok(not_ours)
    }

    /// Refuses an image that could never be evicted, if with the others like it it passes the cap.
    pub(super) fn check_room(&self, key: &Key, layers: &[Layer]) -> Result<(), Fault> {
        let listed = self.0.layers.sizes().and_then(|sizes| Ok((sizes, self.0.catalog.all()?)));
        let (sizes, records) = listed.map_err(|error| self.disk_fault(error))?;
        let kept: HashSet<_> = records
            .iter()
            .filter(|each| each.key != *key)
            .filter(|each| matches!(each.record.source, Source::Import | Source::Build))
            .flat_map(|each| names(&each.record))
            .chain(layers.iter().map(Layer::name))
            .collect();
        let total = ByteSize(kept.into_iter().filter_map(|layer| sizes.get(layer)).sum());
        let cap = self.0.config.max_size;
        if total > cap {
            return Err(Fault::Internal(format!(
                "imported and built images, which are never evicted, would take {total}, and \
                 images.max_size is {cap}; raise it, or use `rollfarm image remove`"
            )));
        }
        Ok(())
    }
}

/// The layers that one pass may discard. It keeps them locked, so that nothing starts to use them.
struct Plan<'a> {
    lock: Lock,
    sizes: HashMap<&'a str, u64>,
    users: HashMap<&'a str, usize>,
    doomed: HashSet<&'a str>,
    /// What the store will take without the doomed.
    total: u64,
    must_retry: bool,
}

impl<'a> Plan<'a> {
    fn new(folders: &'a BTreeMap<String, u64>, records: &'a [Listed], lock: Lock) -> Self {
        let (mut sizes, mut users) = (HashMap::new(), HashMap::new());
        for (folder, bytes) in folders {
            *sizes.entry(layers::original(folder)).or_default() += bytes;
            users.insert(layers::original(folder), 0);
        }
        for layer in records.iter().flat_map(|each| names(&each.record)) {
            *users.entry(layer).or_default() += 1;
        }
        let total = folders.values().sum();
        Self { lock, sizes, users, doomed: HashSet::new(), total, must_retry: false }
    }

    fn release(&mut self, record: &'a Record) -> io::Result<()> {
        for layer in names(record) {
            self.users.entry(layer).and_modify(|users| *users -= 1);
        }
        self.doom_unused(names(record))
    }

    fn doom_unused(&mut self, layers: impl Iterator<Item = &'a str>) -> io::Result<()> {
        for layer in layers.filter(|layer| self.users.get(layer) == Some(&0)) {
            if !self.lock.try_add(&layers::claim(layer))? {
                self.must_retry = true;
            } else if self.doomed.insert(layer) {
                self.total -= self.sizes.get(layer).unwrap_or(&0);
            }
        }
        Ok(())
    }
}

pub(super) fn names(record: &Record) -> impl Iterator<Item = &str> {
    record.layers.iter().filter_map(|digest| layers::name_of(digest))
}
