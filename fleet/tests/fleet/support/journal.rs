//! Counts what runs from outside. Every process appends to one file, so the kernel orders the lines.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    path::Path,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Joined,
    Start {
        job: u64,
        weight: u32,
        cost: u32,
    },
    End {
        job: u64,
    },
    Error(String),
    LeaseLost,
    /// A job is about to report a 429.
    Overloaded,
    /// Killed or frozen, so the jobs that it was running no longer count.
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub member: u32,
    pub at: Duration,
    pub event: Event,
}

pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

pub fn append(path: &Path, member: u32, event: Event) {
    let entry = Entry {
        member,
        at: now(),
        event,
    };
    let line = serde_json::to_string(&entry).unwrap() + "\n";
    let mut file = File::options().append(true).open(path).unwrap();
    file.write_all(line.as_bytes()).unwrap();
}

pub struct Journal(NamedTempFile);

impl Journal {
    pub fn new() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn entries(&self) -> Vec<Entry> {
        let text = fs::read_to_string(self.path()).unwrap();
        let whole = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The weight that runs after each start, and when that was.
    pub fn load(&self) -> Vec<(Duration, u32)> {
        let (mut running, mut load) = (HashMap::new(), Vec::new());
        for Entry { member, at, event } in self.entries() {
            match event {
                Event::Start { job, weight, .. } => {
                    running.insert((member, job), weight);
                    load.push((at, running.values().sum()));
                }
                Event::End { job } => drop(running.remove(&(member, job))),
                Event::Stopped => running.retain(|&(owner, _), _| owner != member),
                _ => {}
            }
        }
        load
    }

    pub fn peak(&self) -> u32 {
        self.peak_since(Duration::ZERO)
    }

    pub fn peak_since(&self, since: Duration) -> u32 {
        let load = self.load().into_iter().filter(|&(at, _)| at >= since);
        load.map(|(_, weight)| weight).max().unwrap_or(0)
    }

    pub fn errors(&self) -> Vec<String> {
        let error = |entry: Entry| match entry.event {
            Event::Error(error) => Some(error),
            _ => None,
        };
        self.entries().into_iter().filter_map(error).collect()
    }
}
