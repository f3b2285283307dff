//! The thread that fetches records. It joins no group: it assigns itself the partitions and offsets that tables ask
//! for.
//!
//! Tables that are near each other in a partition share its fetches. Those far behind get other clients, so that
//! they do not hold up the rest.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::assignment::{Assignment, Stalled};
use super::consumer::{plain_consumer, probe};
use super::inbox::Outbox;
use super::kafka_client::KafkaClient;
use super::readings::Reading;
use super::view::View;
use crate::change::{Offset, TopicPartition};
use crate::config::Shares;
use crate::error::Result;

/// A table waits for others to read this much, rather than have all that follows read twice.
const NEAR_BYTES: i64 = 64 << 20;
const MAX_LAGGING_CLIENTS: usize = 3;

pub enum Command {
    Read(Reading, Outbox),
    Stop(TopicPartition, Outbox),
    /// Whether a partition has records where it stalled.
    Probed(Stalled, Result<bool>),
}

impl Command {
    pub fn read(at: &TopicPartition, from: Option<Offset>, outbox: &Outbox) -> Self {
        Self::Read(Reading::new(at.clone(), from, outbox.clone()), outbox.clone())
    }
}

pub struct Fetcher {
    client: KafkaClient,
    group: String,
    shares: Shares,
    view: watch::Receiver<Arc<View>>,
    commands: Sender<Command>,
    leading: Assignment,
    /// Only while some table is far behind another.
    lagging: Vec<Assignment>,
    /// Of tables whose inboxes have stayed full.
    paused: Vec<Reading>,
    probe: Option<std::thread::JoinHandle<()>>,
}

impl Fetcher {
    pub fn new(
        client: KafkaClient,
        group: &str,
        shares: Shares,
        view: watch::Receiver<Arc<View>>,
        commands: Sender<Command>,
    ) -> Result<Self> {
        let leading = Assignment::new(plain_consumer(&client, group, shares, false)?);
        Ok(Self {
            client,
            group: group.to_owned(),
            shares,
            view,
            commands,
            leading,
            lagging: Vec::new(),
            paused: Vec::new(),
            probe: None,
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let mut checked = Instant::now();
        while self.view.has_changed().is_ok() {
            for command in commands.try_iter() {
                self.obey(command);
            }
            for reading in self.paused.extract_if(.., |reading| !reading.is_full()).collect::<Vec<_>>() {
                self.place(reading);
            }
            // One client must not wait long for records while the other has some.
            let (wait, mut has_fetched) = (Duration::from_millis(if self.lagging.is_empty() { 20 } else { 1 }), false);
            let (is_due, view) = (checked.elapsed() >= Duration::from_millis(100), self.view.borrow().clone());
            let mut stalled = None;
            for assignment in [&mut self.leading].into_iter().chain(&mut self.lagging) {
                if assignment.hold_back(&mut self.paused) {
                    continue;
                }
                assignment.fetch(wait);
                has_fetched = true;
                if is_due {
                    let may_probe =
                        stalled.is_none() && self.probe.as_ref().is_none_or(std::thread::JoinHandle::is_finished);
                    stalled = assignment.pass_gaps(&view, may_probe).or(stalled);
                }
            }
            if let Some(stalled) = stalled {
                self.start_probe(stalled);
            }
            if !has_fetched {
                std::thread::sleep(Duration::from_millis(1));
            } else if is_due {
                self.rejoin();
                checked = Instant::now();
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Read(reading, outbox) => {
                self.stop(&reading.at, &outbox);
                self.paused.push(reading);
            }
            Command::Stop(at, outbox) => self.stop(&at, &outbox),
            Command::Probed(stalled, has_records) => {
                for assignment in [&mut self.leading].into_iter().chain(&mut self.lagging) {
                    assignment.resolve(&stalled, &has_records);
                }
            }
        }
    }

    fn stop(&mut self, at: &TopicPartition, outbox: &Outbox) {
        self.paused.retain(|reading| reading.at != *at || !reading.is_for(outbox));
        for assignment in [&mut self.leading].into_iter().chain(&mut self.lagging) {
            assignment.stop(at, outbox);
        }
    }

    /// About how many bytes of the partition lie between `offset` and the leading client's furthest reading.
    fn bytes_behind(&self, at: &TopicPartition, offset: Option<Offset>) -> i64 {
        let Some((readings, record_bytes)) = self.leading.readings(at) else { return 0 };
        let view = self.view.borrow();
        let start = view
            .topics
            .get(&at.topic)
            .and_then(|topic| topic.partitions.get(&at.partition))
            .map_or(0, |held| held.start);
        (readings.furthest().unwrap_or(start) - offset.unwrap_or(start)).saturating_mul(record_bytes as i64)
    }

    fn place(&mut self, reading: Reading) {
        let behind = self.bytes_behind(&reading.at, reading.next);
        if behind > NEAR_BYTES {
            return self.add_lagging(reading);
        }
        if behind < -NEAR_BYTES {
            for other in self.leading.take(&reading.at) {
                self.add_lagging(other);
            }
        }
        self.leading.add(reading);
    }

    fn add_lagging(&mut self, reading: Reading) {
        // A client that does not read the partition yet is as good as one that is just near enough.
        let distance = |client: &Assignment| {
            client.readings(&reading.at).map_or(NEAR_BYTES, |(own, record_bytes)| {
                (own.next().unwrap_or(0) - reading.next.unwrap_or(0)).abs().saturating_mul(record_bytes as i64)
            })
        };
        let may_add = self.lagging.len() < MAX_LAGGING_CLIENTS;
        let nearest = self.lagging.iter_mut().min_by_key(|client| distance(client));
        if let Some(client) = nearest.filter(|client| !may_add || distance(client) <= NEAR_BYTES) {
            return client.add(reading);
        }
        // They get less prefetch, since the process's shares of memory count only one client.
        let shares = Shares { prefetch: self.shares.prefetch / 4, ..self.shares };
        match plain_consumer(&self.client, &self.group, shares, false).map(Assignment::new) {
            Ok(client) => self.lagging.push_mut(client).add(reading),
            Err(cause) => reading.fail(&cause),
        }
    }

    /// Hands the partitions that have caught up back to the leading client.
    fn rejoin(&mut self) {
        for mut lagging in std::mem::take(&mut self.lagging) {
            let is_near = |at: &&TopicPartition| {
                lagging.readings(at).is_some_and(|(own, _)| self.bytes_behind(at, own.next()) <= NEAR_BYTES / 2)
            };
            for at in lagging.partitions().filter(is_near).cloned().collect::<Vec<_>>() {
                for reading in lagging.take(&at) {
                    self.leading.add(reading);
                }
            }
            let is_needed = lagging.partitions().next().is_some() || !self.paused.is_empty();
            self.lagging.extend(is_needed.then_some(lagging));
        }
    }

    fn start_probe(&mut self, stalled: Stalled) {
        let (client, group, commands) = (self.client.clone(), self.group.clone(), self.commands.clone());
        self.probe = Some(std::thread::spawn(move || {
            if let Some(has_records) = probe(&client, &group, &stalled.at, stalled.from) {
                let _ = commands.send(Command::Probed(stalled, has_records));
            }
        }));
    }
}
