//! One worker's connection to the catalog, the store and the topic: slow, faulty, and stalled while it is frozen.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use iceberg::{TableRequirement, TableUpdate};
use tokio::sync::watch;

use super::pick;
use super::world::{Service, World, with_simulated_time};
use crate::catalog::{Catalog, Loaded, NewTable, Outcome, Response, TableCommit, metadata_file};
use crate::change::{Offset, Offsets, Records, TopicPartition};
use crate::clock;
use crate::config::{Start, TableName};
use crate::error::{Error, Result};
use crate::source::{Outbox, Reading, Readings, Sampler, Source, Topic, Topics, View};
use crate::storage::{Listed, Store, Upload};

#[derive(Clone, Copy, PartialEq)]
pub enum Power {
    Running,
    Frozen,
    /// No call of its ever returns again, which is all that others can see of a SIGKILL.
    Killed,
    Flawless,
}

pub struct Link {
    world: Arc<World>,
    own: Weak<Self>,
    power: Mutex<Power>,
    view: Mutex<Arc<View>>,
    /// One for each receiver, since a channel wakes its receivers in an order that no seed decides.
    watchers: Mutex<Vec<watch::Sender<Arc<View>>>>,
    readings: Mutex<BTreeMap<TopicPartition, Readings>>,
}

impl Link {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        let link = Self::with_power(world, Power::Running);
        link.deliver();
        link
    }

    pub fn with_power(world: &Arc<World>, power: Power) -> Arc<Self> {
        Arc::new_cyclic(|own| Self {
            world: world.clone(),
            own: own.clone(),
            power: power.into(),
            view: Mutex::default(),
            watchers: Mutex::default(),
            readings: Mutex::default(),
        })
    }

    pub fn power(&self) -> Power {
        *self.power.lock().unwrap()
    }

    pub fn set_power(&self, power: Power) {
        *self.power.lock().unwrap() = power;
    }

    pub fn assign(&self, partitions: impl Iterator<Item = TopicPartition>) {
        let owned = partitions.collect();
        self.change_view(|view| view.owned = owned);
    }

    fn change_view(&self, change: impl FnOnce(&mut View)) {
        let mut view = self.view.lock().unwrap();
        change(Arc::make_mut(&mut view));
        self.watchers.lock().unwrap().retain(|watcher| watcher.send(view.clone()).is_ok());
    }

    fn topics(&self) -> Topics {
        let mut topics = Topics::new();
        self.world.with(|shared| {
            for (at, messages) in shared.partitions() {
                let end = messages.last().map_or(0, |last| last.offset + 1);
                topics.entry(at.topic).or_default().partitions.insert(at.partition, 0..end);
            }
        });
        topics
    }

    /// Sends what is new, except from a partition that lags this time.
    pub fn deliver(&self) {
        if self.power() != Power::Running || self.world.is_away(Service::Broker) {
            return;
        }
        self.change_view(|view| view.topics = self.topics());
        for (at, reading) in self.readings.lock().unwrap().iter_mut().filter(|_| !self.world.fault(5)) {
            self.world.with(|shared| {
                for message in shared.partitions().into_iter().filter(|(own, _)| own == at).flat_map(|(_, own)| own) {
                    let Ok(()) = reading.offer(message.offset, |records| {
                        records.push(
                            message.offset,
                            message.timestamp_ms,
                            message.key.as_deref().map(str::as_bytes),
                            message.value.as_deref().map(str::as_bytes),
                            message.run.as_ref().map(|run| (&b"__debezium.context.runId"[..], Some(run.as_bytes()))),
                        );
                        Ok::<_, std::convert::Infallible>(())
                    });
                }
            });
            reading.send();
        }
    }

    /// One call to a service: it takes time, stalls while the worker is frozen, and sometimes fails.
    async fn travel(&self, service: Service) -> Result<()> {
        if self.power() == Power::Flawless {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(pick(30) as u64)).await;
        while self.power() == Power::Frozen {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        match self.power() {
            Power::Killed => std::future::pending().await,
            _ if self.world.is_away(service) || self.world.fault(150) => Err(Error::outage("injected")),
            _ => Ok(()),
        }
    }

    async fn travel_to_write(&self) -> Result<()> {
        self.travel(Service::Store).await?;
        if self.power() != Power::Flawless && self.world.is_away(Service::DiskSpace) {
            return Err(Error::outage("the disk is full"));
        }
        Ok(())
    }

    fn through_here(&self, loaded: Loaded) -> Loaded {
        Loaded { store: self.own.upgrade().unwrap(), ..loaded }
    }
}

#[async_trait]
impl Catalog for Link {
    fn identity(&self) -> String {
        "the simulated catalog".into()
    }

    async fn load(&self, name: &TableName, _: Option<&Loaded>) -> Result<Option<Loaded>> {
        self.travel(Service::Catalog).await?;
        Ok(self.world.with(|shared| shared.tables.get(name).cloned()).map(|loaded| self.through_here(loaded)))
    }

    async fn create(&self, name: &TableName, table: NewTable) -> Result<Response> {
        let store: Arc<dyn Store> = self.own.upgrade().unwrap();
        let loaded = with_simulated_time(
            metadata_file::stage_first(&store, metadata_file::table_location("s3://lake", name), table).await?.loaded,
        );
        let winner =
            self.world.with(|shared| shared.tables.entry(name.clone()).or_insert(loaded.clone()).location.clone());
        Ok(if winner == loaded.location { Outcome::Committed(loaded) } else { Outcome::Conflict }.into())
    }

    async fn commit(
        &self,
        name: &TableName,
        _: &Loaded,
        requirements: Vec<TableRequirement>,
        updates: Vec<TableUpdate>,
    ) -> Result<Response> {
        self.travel(Service::Catalog).await?;
        if self.world.fault(8) {
            // It lands at once, late, or never, and the worker hears nothing.
            let (world, name, delay) =
                (self.world.clone(), name.clone(), [Some(0), Some(pick(500)), Some(pick(5000)), None][pick(4)]);
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(delay? as u64)).await;
                world.land(&name, &requirements, updates).await.ok()
            });
            return Ok(Outcome::Unknown(Error::outage("injected timeout")).into());
        }
        let landed = self.world.land(name, &requirements, updates).await?;
        Ok(Response::from(match (self.travel(Service::Catalog).await, landed) {
            (Err(cause), _) => Outcome::Unknown(cause),
            // A proxy has sent it twice, and the second answer comes back: a conflict, or a refusal of its sequence
            // number.
            (Ok(()), Some(_)) if self.world.fault(10) => Outcome::Conflict,
            (Ok(()), Some(_)) if self.world.fault(40) => return Err(Error::stale("injected refusal")),
            (Ok(()), Some(loaded)) => Outcome::Committed(self.through_here(loaded)),
            (Ok(()), None) => Outcome::Conflict,
        }))
    }

    fn is_atomic(&self) -> bool {
        self.world.with(|shared| shared.bank.as_ref().is_some_and(|bank| bank.is_atomic))
    }

    async fn commit_together(&self, commits: Vec<TableCommit<'_>>) -> Result<(Outcome<Vec<Loaded>>, Vec<String>)> {
        self.travel(Service::Catalog).await?;
        let commits = commits.into_iter().map(|own| (own.name.clone(), own.requirements, own.updates)).collect();
        if self.world.fault(8) {
            let (world, delay) = (self.world.clone(), [Some(0), Some(pick(500)), Some(pick(5000)), None][pick(4)]);
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(delay? as u64)).await;
                world.land_together(commits).await.ok()
            });
            return Ok((Outcome::Unknown(Error::outage("injected timeout")), Vec::new()));
        }
        let has_landed = self.world.land_together(commits).await?;
        let outcome = match self.travel(Service::Catalog).await {
            Err(cause) => Outcome::Unknown(cause),
            Ok(()) if has_landed && !self.world.fault(10) => Outcome::Committed(Vec::new()),
            Ok(()) => Outcome::Conflict,
        };
        Ok((outcome, Vec::new()))
    }

    async fn list(&self) -> Result<Vec<TableName>> {
        Ok(self.world.with(|shared| shared.tables.keys().cloned().collect()))
    }

    async fn planned_location(&self, _: &TableName) -> Result<Option<(String, Arc<dyn Store>)>> {
        Ok(None)
    }
}

#[async_trait]
impl Store for Link {
    async fn write_if_absent(&self, uri: &str, bytes: Bytes) -> Result<bool> {
        self.travel_to_write().await?;
        let is_absent = self.world.with(|shared| !shared.files.contains_key(uri));
        self.world.with(|shared| _ = shared.files.entry(uri.to_owned()).or_insert((bytes, clock::now_ms())));
        self.world.audit().await;
        // The answer can be lost too.
        self.travel(Service::Store).await.map(|()| is_absent)
    }

    async fn read(&self, uri: &str) -> Result<Bytes> {
        self.travel(Service::Store).await?;
        self.world
            .with(|shared| shared.files.get(uri).map(|(bytes, _)| bytes.clone()))
            .ok_or_else(|| Error::stale(format!("{uri} is missing")))
    }

    async fn read_ranges(&self, uri: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let bytes = Store::read(self, uri).await?;
        Ok(ranges.iter().map(|range| bytes.slice(range.start as usize..range.end as usize)).collect())
    }

    async fn create(&self, uri: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new((self.own.upgrade().unwrap(), uri.to_owned(), Vec::new())))
    }

    async fn delete(&self, uri: &str) -> Result<()> {
        self.travel(Service::Store).await?;
        self.world.with(|shared| _ = shared.files.remove(uri));
        if uri.contains("/_delta_log/") {
            self.world.audit().await;
        }
        Ok(())
    }

    async fn list(&self, directory: &str) -> Result<Vec<Listed>> {
        self.travel(Service::Store).await?;
        let listed = |(uri, (bytes, modified_ms)): (&String, &(Bytes, i64))| {
            uri.starts_with(directory).then(|| Listed {
                uri: uri.clone(),
                modified_ms: *modified_ms,
                bytes: bytes.len() as u64,
            })
        };
        Ok(self.world.with(|shared| shared.files.iter().filter_map(listed).collect()))
    }
}

#[async_trait]
impl Upload for (Arc<Link>, String, Vec<u8>) {
    async fn write(&mut self, bytes: Bytes) -> Result<()> {
        self.2.extend(bytes);
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        self.0.travel_to_write().await?;
        self.0.world.with(|shared| shared.files.insert(self.1.clone(), (self.2.clone().into(), clock::now_ms())));
        Ok(())
    }
}

#[async_trait]
impl Sampler for Link {
    async fn sample(&self, _: &TopicPartition, _: Offset, _: usize) -> Result<Records> {
        Err(Error::stop("no simulated table excludes a column, so nothing is sampled"))
    }
}

#[async_trait]
impl Source for Link {
    fn view(&self) -> watch::Receiver<Arc<View>> {
        let (sender, receiver) = watch::channel(self.view.lock().unwrap().clone());
        self.watchers.lock().unwrap().push(sender);
        receiver
    }

    fn read(&self, at: &TopicPartition, from: Option<Offset>, outbox: &Outbox) {
        self.readings.lock().unwrap().entry(at.clone()).or_default().add(Reading::new(
            at.clone(),
            from,
            outbox.clone(),
        ));
        self.deliver();
    }

    fn stop(&self, at: &TopicPartition, outbox: &Outbox) {
        let mut readings = self.readings.lock().unwrap();
        readings.entry(at.clone()).or_default().remove(outbox);
        readings.retain(|_, own| !own.is_empty());
    }

    fn acknowledge(&self, _: Offsets) {}

    async fn resolve_start(&self, _: &Arc<str>, _: Start) -> Result<Offsets> {
        Ok(Offsets::default())
    }

    async fn current_topics(&self, _: Arc<dyn for<'a> Fn(&'a str) -> bool + Send + Sync>) -> Result<Topics> {
        self.travel(Service::Broker).await.map(|()| self.topics())
    }

    async fn current(&self, topic: &Arc<str>) -> Result<Option<Topic>> {
        Ok(self.topics().remove(topic))
    }
}
