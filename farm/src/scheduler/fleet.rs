//! The workers: what each offers, what it holds, and which has the most room.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::queue::Lane;
use super::{EpisodeId, Kind, Offer, Runtime, SnapshotId, WorkerId};

/// Past this, a worker's oldest snapshot is forgotten, and is then looked for on any worker.
const MAX_SNAPSHOTS_PER_WORKER: usize = 100_000;

/// The share of a worker's capacity that is in use, in millionths.
type Load = u64;

#[derive(Default)]
pub struct Fleet {
    members: BTreeMap<WorkerId, Member>,
    /// Each kind and runtime that a connected worker has room for, the least loaded worker first.
    rooms: BTreeSet<(Kind, Option<Runtime>, Load, WorkerId)>,
    /// How many workers offer each runtime.
    offered: BTreeMap<Runtime, usize>,
    default_runtime: Option<Runtime>,
    snapshots: HashMap<SnapshotId, WorkerId>,
}

pub struct Member {
    offer: Offer,
    /// Runtimes of its offer that are being tried, or have failed.
    withheld: BTreeSet<Runtime>,
    connected: bool,
    episodes: BTreeMap<EpisodeId, Kind>,
    grades: usize,
    snapshots: VecDeque<SnapshotId>,
}

impl Member {
    pub fn fits(&self, lane: &Lane) -> bool {
        let runtime = lane.runtime.as_ref().or(self.offer.runtimes.first());
        self.load(lane.kind).is_some() && self.has(runtime) && self.has(lane.verifier.as_ref())
    }

    /// How many more episodes it could take.
    pub fn room(&self) -> usize {
        self.offer.max_episodes.saturating_sub(self.episodes.len())
    }

    fn offers(&self, runtime: Option<&Runtime>) -> bool {
        runtime.is_none_or(|runtime| self.offer.runtimes.contains(runtime))
    }

    fn has(&self, runtime: Option<&Runtime>) -> bool {
        self.offers(runtime) && runtime.is_none_or(|runtime| !self.withheld.contains(runtime))
    }

    /// `None` if it cannot be given one more of this kind.
    fn load(&self, kind: Kind) -> Option<Load> {
        let (used, most) = match kind {
            Kind::Episode => (self.episodes.len(), self.offer.max_episodes),
            Kind::Grade => (self.grades, self.offer.max_grades),
        };
        (self.connected && self.room() > 0 && used < most)
            .then(|| used as Load * 1_000_000 / most as Load)
    }

    fn rooms(&self, id: WorkerId) -> impl Iterator<Item = (Kind, Option<Runtime>, Load, WorkerId)> {
        let loads = [Kind::Episode, Kind::Grade].map(|kind| Some((kind, self.load(kind)?)));
        loads.into_iter().flatten().flat_map(move |(kind, load)| {
            let runtimes = self.offer.runtimes.iter().cloned().map(Some).chain([None]);
            runtimes.map(move |runtime| (kind, runtime, load, id))
        })
    }
}

impl Fleet {
    pub fn get(&self, id: WorkerId) -> Option<&Member> {
        self.members.get(&id)
    }

    pub fn ids(&self) -> impl Iterator<Item = WorkerId> {
        self.members.keys().copied()
    }

    pub fn runtimes(&self) -> impl Iterator<Item = &Runtime> {
        self.offered.keys()
    }

    pub fn default_runtime(&self) -> Option<&Runtime> {
        self.default_runtime.as_ref()
    }

    /// Adds a worker that is not yet connected. One that is already known keeps its first offer.
    pub fn add(&mut self, id: WorkerId, offer: Offer) {
        if self.members.contains_key(&id) {
            return;
        }
        for runtime in &offer.runtimes {
            *self.offered.entry(runtime.clone()).or_default() += 1;
        }
        let (withheld, episodes, snapshots) = Default::default();
        let member = Member { offer, withheld, connected: false, episodes, grades: 0, snapshots };
        self.members.insert(id, member);
        self.choose_default_runtime();
    }

    /// Forgets a worker, and returns the episodes that it held.
    pub fn remove(&mut self, id: WorkerId) -> Option<Vec<EpisodeId>> {
        self.set_connected(id, false);
        let member = self.members.remove(&id)?;
        for runtime in &member.offer.runtimes {
            self.offered.entry(runtime.clone()).and_modify(|count| *count -= 1);
        }
        self.offered.retain(|_, count| *count > 0);
        self.choose_default_runtime();
        for snapshot in &member.snapshots {
            self.forget_snapshot(id, snapshot);
        }
        Some(member.episodes.into_keys().collect())
    }

    /// Returns whether that is a change.
    pub fn set_connected(&mut self, id: WorkerId, connected: bool) -> bool {
        self.change(id, |member| std::mem::replace(&mut member.connected, connected))
            .is_some_and(|before| before != connected)
    }

    pub fn set_withheld(&mut self, id: WorkerId, runtime: &Runtime, withheld: bool) {
        self.change(id, |member| match withheld {
            true => member.withheld.insert(runtime.clone()),
            false => member.withheld.remove(runtime),
        });
    }

    /// Returns the runtime that the episode is to have.
    pub fn occupy(&mut self, id: WorkerId, episode: EpisodeId, lane: Lane) -> Option<Runtime> {
        self.change(id, |member| {
            member.episodes.insert(episode, lane.kind);
            member.grades += usize::from(lane.kind == Kind::Grade);
            lane.runtime.or_else(|| member.offer.runtimes.first().cloned())
        })?
    }

    pub fn vacate(&mut self, id: WorkerId, episode: EpisodeId) {
        self.change(id, |member| {
            member.grades -= usize::from(member.episodes.remove(&episode) == Some(Kind::Grade));
        });
    }

    /// The least loaded worker that could take an episode of this lane now.
    pub fn best_for(&self, lane: &Lane) -> Option<WorkerId> {
        if let Some(id) = lane.worker {
            return self.get(id)?.fits(lane).then_some(id);
        }
        let first = (lane.kind, lane.runtime.clone(), 0, WorkerId(0));
        (self.rooms.range(first..))
            .take_while(|(kind, runtime, ..)| *kind == lane.kind && *runtime == lane.runtime)
            .map(|&(.., id)| id)
            .find(|&id| self.get(id).is_some_and(|member| member.fits(lane)))
    }

    pub fn add_snapshot(&mut self, id: WorkerId, snapshot: SnapshotId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        if self.snapshots.insert(snapshot.clone(), id) != Some(id) {
            member.snapshots.push_back(snapshot);
        }
        if member.snapshots.len() > MAX_SNAPSHOTS_PER_WORKER
            && let Some(oldest) = member.snapshots.pop_front()
        {
            self.forget_snapshot(id, &oldest);
        }
    }

    /// The worker known to have a snapshot, if it also has the runtime.
    pub fn holder(&self, snapshot: &SnapshotId, runtime: Option<&Runtime>) -> Option<WorkerId> {
        let &id = self.snapshots.get(snapshot)?;
        self.get(id)?.offers(runtime).then_some(id)
    }

    /// Workers that share a state folder report the same snapshots, and the last to do so counts.
    fn forget_snapshot(&mut self, id: WorkerId, snapshot: &SnapshotId) {
        if self.snapshots.get(snapshot) == Some(&id) {
            self.snapshots.remove(snapshot);
        }
    }

    /// The default stays while any worker offers it, so that it does not drift during a run.
    fn choose_default_runtime(&mut self) {
        if self.default_runtime.as_ref().is_none_or(|default| !self.offered.contains_key(default)) {
            let mut defaults = self.members.values().filter_map(|one| one.offer.runtimes.first());
            self.default_runtime = defaults.next().cloned();
        }
    }

    /// Every change to a member goes through here, to keep `rooms` true.
    fn change<T>(&mut self, id: WorkerId, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        let member = self.members.get_mut(&id)?;
        for room in member.rooms(id) {
            self.rooms.remove(&room);
        }
        let result = change(member);
        self.rooms.extend(member.rooms(id));
        Some(result)
    }
}
