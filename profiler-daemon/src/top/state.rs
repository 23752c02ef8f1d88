//! The state of the view, and how keys change it.

use std::cmp::Reverse;

use anyhow::Result;
use profiler_profile::report::Measure;
use profiler_profile::report::reading::{Entry, Heap, Site, Stack};
use ratatui::termion::event::Key;

use super::feed::Update;
use crate::daemon::status::Process;

const PROCESS_MEASURES: [Measure; 3] = [Measure::Live, Measure::Allocated, Measure::Count];

/// The sorted rows of the current level.
pub enum Rows<'a> {
    Processes(Vec<&'a Process>),
    Sites(Vec<&'a Site>),
    Stacks(&'a Site, Vec<&'a Stack>),
}

pub struct State {
    pub source: String,
    pub processes: Vec<Process>,
    pub heap: Option<Heap>,
    /// Why the last update failed, if it did. The screen then shows stale data.
    pub error: Option<String>,
    pub is_paused: bool,
    /// How many rows the screen has room for.
    pub page: usize,
    order: Measure,
    /// The ids of the process and then the site that the user has opened.
    entered: Vec<u64>,
    /// The id of the selected row, so that the cursor follows the row when the order changes.
    /// `None` selects the first row.
    cursor: Option<u64>,
}

impl State {
    pub fn new(source: String, pid: Option<u32>, order: Measure) -> Self {
        let (processes, heap, error, is_paused, page, cursor) = Default::default();
        let entered = pid.into_iter().map(u64::from).collect();
        Self { source, processes, heap, error, is_paused, page, order, entered, cursor }
    }

    pub fn watched(&self) -> Option<u32> {
        self.entered.first().map(|&pid| pid as u32)
    }

    pub fn update(&mut self, update: Result<Update>) {
        let awaits_heap = self.watched().is_some() && self.heap.is_none();
        if self.is_paused && !awaits_heap {
            return;
        }
        let outcome = update.and_then(|Update { processes, watched }| {
            self.processes = processes;
            if let Some((_, heap)) = watched.filter(|&(pid, _)| Some(pid) == self.watched()) {
                self.heap = Some(heap?);
            }
            Ok(())
        });
        self.error = outcome.err().map(|error| format!("{error:#}"));
    }

    /// The measures that the current level can show.
    pub fn measures(&self) -> &[Measure] {
        self.heap.as_ref().map_or(&PROCESS_MEASURES, |heap| &heap.measures)
    }

    pub fn order(&self) -> Measure {
        if self.measures().contains(&self.order) { self.order } else { Measure::Live }
    }

    pub fn rows(&self) -> Rows<'_> {
        let sites = self.heap.as_ref().map_or(&[][..], |heap| &heap.sites);
        let site = self.entered.get(1).and_then(|&id| sites.iter().find(|it| it.entry.id == id));
        match (self.watched(), site) {
            (None, _) => {
                let mut processes = Vec::from_iter(&self.processes);
                let order = self.order();
                processes.sort_by_key(|it| Reverse((process_amount(it, order), it.alloc_bytes)));
                Rows::Processes(processes)
            }
            (_, None) => Rows::Sites(self.ranked(sites, |site| &site.entry)),
            (_, Some(site)) => Rows::Stacks(site, self.ranked(&site.stacks, |stack| &stack.entry)),
        }
    }

    pub fn ranked<'a, T>(&self, all: &'a [T], entry: fn(&T) -> &Entry) -> Vec<&'a T> {
        let (mut ranked, order) = (Vec::from_iter(all), self.order());
        ranked.sort_by_key(|it| Reverse(entry(it).amounts[order]));
        ranked
    }

    pub fn cursor_among(&self, rows: &Rows) -> usize {
        rows.ids().iter().position(|&id| Some(id) == self.cursor).unwrap_or(0)
    }

    pub fn press(&mut self, key: Key) {
        let rows = self.rows();
        let (ids, row, depth) = (rows.ids(), self.cursor_among(&rows), rows.depth());
        // The open site may be gone, because its id changes when its debug file is found.
        self.entered.truncate(depth);
        let at = |row: usize| ids.get(row).or(ids.last()).copied();
        match key {
            Key::Up | Key::Char('k') => self.cursor = at(row.saturating_sub(1)),
            Key::Down | Key::Char('j') => self.cursor = at(row + 1),
            Key::PageUp => self.cursor = at(row.saturating_sub(self.page)),
            Key::PageDown => self.cursor = at(row + self.page),
            Key::Home | Key::Char('g') => self.cursor = None,
            Key::End | Key::Char('G') => self.cursor = at(usize::MAX),
            Key::Right | Key::Char('\n' | 'l') if depth < 2 => {
                self.entered.extend(at(row));
                self.cursor = None;
            }
            Key::Left | Key::Esc | Key::Backspace | Key::Char('h') if depth > 0 => {
                self.cursor = self.entered.pop();
                if self.entered.is_empty() {
                    (self.heap, self.error) = (None, None);
                }
            }
            Key::Char('s') => {
                let measures = self.measures();
                let now = measures.iter().position(|&it| it == self.order()).unwrap_or(0);
                (self.order, self.cursor) = (measures[(now + 1) % measures.len()], None);
            }
            Key::Char(' ') => self.is_paused ^= true,
            _ => {}
        }
    }
}

impl Rows<'_> {
    fn ids(&self) -> Vec<u64> {
        match self {
            Self::Processes(processes) => processes.iter().map(|it| it.pid.into()).collect(),
            Self::Sites(sites) => sites.iter().map(|it| it.entry.id).collect(),
            Self::Stacks(_, stacks) => stacks.iter().map(|it| it.entry.id).collect(),
        }
    }

    fn depth(&self) -> usize {
        match self {
            Self::Processes(_) => 0,
            Self::Sites(_) => 1,
            Self::Stacks(..) => 2,
        }
    }
}

pub fn process_amount(process: &Process, measure: Measure) -> Option<u64> {
    match measure {
        Measure::Live => process.live_bytes,
        Measure::Allocated => process.alloc_bytes,
        Measure::Count => process.alloc_count,
        _ => None,
    }
}
