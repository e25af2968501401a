//! The requests that wait for room.
//!
//! Those that are alike stand in one line, first come first served, so that only the head of each
//! line has to be looked at, and one that cannot be placed holds up only its like.

use std::collections::{BTreeMap, BTreeSet};

use super::{Client, Counts, Kind, Lane, Request, Run, Time};

/// Of one client. The work of each decision grows with the number of lines.
const MAX_LINES: usize = 1024;

/// A place in the queue. The lowest came first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    run: Run,
    priority: i32,
    lane: Lane,
    count: usize,
}

impl Likeness {
    fn of(Request { episodes, run, priority, lane, .. }: &Request) -> Self {
        Self { run: run.clone(), priority: *priority, lane: lane.clone(), count: episodes.len() }
    }
}

struct Line {
    /// Not empty.
    tickets: BTreeSet<Ticket>,
    /// `Queue::served` when this line began or last moved.
    moved: usize,
}

struct Waiting {
    request: Request,
    since: Time,
    lapses: u32,
}

/// The first request of a line.
pub struct Head<'a> {
    pub ticket: Ticket,
    pub request: &'a Request,
    /// How many requests of its kind have been served while its line has stood still.
    pub passed_over: usize,
}

#[derive(Default)]
pub struct Queue {
    lines: BTreeMap<Likeness, Line>,
    waiting: BTreeMap<Ticket, Waiting>,
    episodes: usize,
    served: Counts,
    last: Ticket,
}

impl Queue {
    /// In episodes.
    pub fn len(&self) -> usize {
        self.episodes
    }

    pub fn holds(&self, ticket: Ticket) -> bool {
        self.waiting.contains_key(&ticket)
    }

    pub fn oldest(&self) -> Option<Time> {
        self.waiting.first_key_value().map(|(_, waiting)| waiting.since)
    }

    pub fn has_too_many_lines(&self, client: &Client) -> bool {
        self.lines.len() > MAX_LINES
            && self.lines.keys().filter(|line| line.run.client == *client).count() > MAX_LINES
    }

    pub fn heads(&self, kind: Kind) -> impl Iterator<Item = Head<'_>> {
        let lines = self.lines.iter().filter(move |(line, _)| line.lane.kind == kind);
        lines.filter_map(move |(_, line)| {
            let &ticket = line.tickets.first()?;
            let request = &self.waiting.get(&ticket)?.request;
            Some(Head { ticket, request, passed_over: self.served[kind] - line.moved })
        })
    }

    pub fn next_ticket(&mut self) -> Ticket {
        self.last.0 += 1;
        self.last
    }

    pub fn push(&mut self, ticket: Ticket, request: Request, now: Time) {
        let new = Line { tickets: BTreeSet::new(), moved: self.served[request.lane.kind] };
        self.lines.entry(Likeness::of(&request)).or_insert(new).tickets.insert(ticket);
        self.episodes += request.episodes.len();
        self.waiting.insert(ticket, Waiting { request, since: now, lapses: 0 });
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Request> {
        let Waiting { request, .. } = self.waiting.remove(&ticket)?;
        self.episodes -= request.episodes.len();
        let likeness = Likeness::of(&request);
        let line = self.lines.get_mut(&likeness)?;
        line.tickets.remove(&ticket);
        if line.tickets.is_empty() {
            self.lines.remove(&likeness);
        }
        Some(request)
    }

    /// Removes a request whose turn has come.
    pub fn serve(&mut self, ticket: Ticket) -> Option<Request> {
        let request = self.remove(ticket)?;
        self.served[request.lane.kind] += 1;
        if let Some(line) = self.lines.get_mut(&Likeness::of(&request)) {
            line.moved = self.served[request.lane.kind];
        }
        Some(request)
    }

    /// How often others have been let into the room that was kept for this group.
    pub fn lapses(&self, ticket: Ticket) -> u32 {
        self.waiting.get(&ticket).map_or(0, |waiting| waiting.lapses)
    }

    pub fn note_lapse(&mut self, ticket: Ticket) {
        if let Some(waiting) = self.waiting.get_mut(&ticket) {
            waiting.lapses += 1;
        }
    }
}
