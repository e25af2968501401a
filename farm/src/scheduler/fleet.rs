//! The workers: what each offers, what it holds, and which is best for an episode.

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use super::{Affinity, Asset, Counts, EpisodeId, Kind, Lane, Request, Runtime, WorkerId};

/// Past this, a worker's oldest image or snapshot is forgotten, which only costs a copy.
const MAX_ASSETS: usize = 100_000;

/// The load of a worker that is full.
const FULL: usize = 1 << 20;

/// A worker that must first get the image counts as this much busier.
const LACKING_IMAGE: usize = FULL / 8;

/// What a worker says that it can take.
#[derive(Debug, Clone)]
pub struct Offer {
    /// Not empty. The first is its default.
    pub runtimes: Vec<Runtime>,
    pub most: Counts,
}

pub struct Member {
    pub offer: Offer,
    /// What its machine can bear just now.
    pub limit: Counts,
    pub used: Counts,
    pub connected: bool,
    pub draining: bool,
    /// Runtimes of its offer that are being tried, or have failed.
    pub(super) withheld: BTreeSet<Runtime>,
    episodes: BTreeMap<EpisodeId, Kind>,
    assets: HashSet<Asset>,
    assets_by_age: VecDeque<Asset>,
}

impl Member {
    pub(super) fn occupy(&mut self, episode: EpisodeId, kind: Kind) {
        self.episodes.insert(episode, kind);
        self.used[kind] += 1;
    }

    pub(super) fn add_asset(&mut self, asset: Asset) {
        if self.assets.insert(asset) {
            self.assets_by_age.push_back(asset);
        }
        if self.assets.len() > MAX_ASSETS
            && let Some(oldest) = self.assets_by_age.pop_front()
        {
            self.assets.remove(&oldest);
        }
    }

    fn bearable(&self, kind: Kind) -> usize {
        self.offer.most[kind].min(self.limit[kind])
    }

    fn room(&self, kind: Kind) -> usize {
        let open = self.connected && !self.draining;
        if open { self.bearable(kind).saturating_sub(self.used[kind]) } else { 0 }
    }

    /// Whether it would do, if it had room.
    fn suits(&self, lane: &Lane) -> bool {
        let has =
            |runtime| self.offer.runtimes.contains(runtime) && !self.withheld.contains(runtime);
        let runtime = lane.runtime.as_ref().or(self.offer.runtimes.first());
        !self.draining && runtime.is_some_and(has) && lane.verifier.as_ref().is_none_or(has)
    }

    fn cost(&self, id: WorkerId, Request { lane, affinity, .. }: &Request) -> usize {
        let load = self.used[lane.kind] * FULL / self.offer.most[lane.kind].max(1);
        load + match affinity {
            Affinity::Image(image) if !self.assets.contains(image) => LACKING_IMAGE,
            Affinity::Snapshot(snapshot) if !self.assets.contains(snapshot) => FULL,
            Affinity::Parent(parent) if *parent != id => FULL,
            _ => 0,
        }
    }
}

#[derive(Default)]
pub struct Fleet {
    members: BTreeMap<WorkerId, Member>,
    /// How many workers offer each runtime.
    offered: BTreeMap<Runtime, usize>,
    default_runtime: Option<Runtime>,
}

impl Fleet {
    pub fn get(&self, id: WorkerId) -> Option<&Member> {
        self.members.get(&id)
    }

    pub fn change<T>(&mut self, id: WorkerId, change: impl FnOnce(&mut Member) -> T) -> Option<T> {
        self.members.get_mut(&id).map(change)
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
        let (used, connected, draining, withheld, episodes, assets, assets_by_age) =
            Default::default();
        let limit = offer.most;
        let member = Member {
            offer,
            limit,
            used,
            connected,
            draining,
            withheld,
            episodes,
            assets,
            assets_by_age,
        };
        self.members.insert(id, member);
        self.choose_default_runtime();
    }

    /// Forgets a worker, and returns the episodes that it held.
    pub fn remove(&mut self, id: WorkerId) -> Option<Vec<EpisodeId>> {
        let member = self.members.remove(&id)?;
        for runtime in &member.offer.runtimes {
            self.offered.entry(runtime.clone()).and_modify(|count| *count -= 1);
        }
        self.offered.retain(|_, count| *count > 0);
        self.choose_default_runtime();
        Some(member.episodes.into_keys().collect())
    }

    pub fn has_room(&self, kind: Kind) -> bool {
        self.members.values().any(|member| member.room(kind) > 0)
    }

    /// What the workers that would do could take if they were empty. `None` if there is none.
    pub fn capacity(&self, lane: &Lane) -> Option<usize> {
        let suitable = self.members.values().filter(|member| member.suits(lane));
        suitable.map(|member| member.offer.most[lane.kind]).reduce(|sum, most| sum + most)
    }

    /// The same, within what their machines can bear just now.
    pub fn bearable(&self, lane: &Lane) -> usize {
        let suitable = self.members.values().filter(|member| member.suits(lane));
        suitable.map(|member| member.bearable(lane.kind)).sum()
    }

    pub fn room(&self, lane: &Lane) -> usize {
        self.open_to(lane, &[]).map(|(_, member)| member.room(lane.kind)).sum()
    }

    pub fn fits(&self, lane: &Lane, reserved: &[Lane], count: usize) -> bool {
        let mut room = 0;
        self.open_to(lane, reserved).any(|(_, member)| {
            room += member.room(lane.kind);
            room >= count
        })
    }

    /// Puts an episode on the best worker that has room, and says with which runtime.
    pub fn seat(
        &mut self,
        episode: EpisodeId,
        request: &Request,
        reserved: &[Lane],
    ) -> Option<(WorkerId, Runtime)> {
        let open = self.open_to(&request.lane, reserved);
        let (id, _) = open.min_by_key(|(id, member)| member.cost(*id, request))?;
        let member = self.members.get_mut(&id)?;
        member.occupy(episode, request.lane.kind);
        if let Affinity::Image(asset) | Affinity::Snapshot(asset) = request.affinity {
            member.add_asset(asset);
        }
        Some((id, request.lane.runtime.as_ref().or(member.offer.runtimes.first())?.clone()))
    }

    pub fn vacate(&mut self, id: WorkerId, episode: EpisodeId) {
        if let Some(member) = self.members.get_mut(&id)
            && let Some(kind) = member.episodes.remove(&episode)
        {
            member.used[kind] -= 1;
        }
    }

    /// The workers with room for this lane, less those that would do for a reserved one.
    fn open_to(&self, lane: &Lane, reserved: &[Lane]) -> impl Iterator<Item = (WorkerId, &Member)> {
        let members = || self.members.iter().map(|(id, member)| (*id, member));
        let avoided = lane.avoid.filter(|&avoid| {
            members().any(|(id, member)| {
                id != avoid && member.connected && member.limit[lane.kind] > 0 && member.suits(lane)
            })
        });
        members().filter(move |(id, member)| {
            member.room(lane.kind) > 0
                && member.suits(lane)
                && Some(*id) != avoided
                && !reserved.iter().any(|lane| member.suits(lane))
        })
    }

    /// The default stays while any worker offers it, so that it does not drift during a run.
    fn choose_default_runtime(&mut self) {
        if self.default_runtime.as_ref().is_none_or(|default| !self.offered.contains_key(default)) {
            let mut defaults = self.members.values().filter_map(|one| one.offer.runtimes.first());
            self.default_runtime = defaults.next().cloned();
        }
    }
}
