//! Kafka as a source: a group member that learns which partitions are assigned, and a fetcher that reads them.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::consumer::Consumer;
use tokio::sync::watch;

use super::cluster::Cluster;
use super::consumer::{logical, next_event, plain_consumer, push_message};
use super::fetch::{Command, Fetcher};
use super::inbox::Outbox;
use super::stalls::OpenTransactions;
use super::view::{Topic, Topics, View};
use super::{MAX_SAMPLE_BYTES, Sampler, Source};
use crate::change::{Offset, Offsets, Records, TopicPartition};
use crate::config::{Config, Shares, Start};
use crate::error::{Error, Result};

const RANGES_EVERY: Duration = Duration::from_secs(1);
const TOPICS_EVERY: Duration = Duration::from_secs(5);

pub struct KafkaSource {
    pub(super) cluster: Arc<Cluster>,
    view: watch::Receiver<Arc<View>>,
    commands: mpsc::Sender<Command>,
    notes: mpsc::Sender<MemberCommand>,
    member: Mutex<Option<std::thread::JoinHandle<()>>>,
    /// The true ends of partitions in which an open transaction hides records.
    hidden_ends: Offsets,
}

enum MemberCommand {
    Acknowledge(Offsets),
    PinStart(Offsets),
    SelectTopics(Arc<Config>),
    Close,
}

impl KafkaSource {
    /// `topics` is what the cluster holds now.
    pub fn start(config: Arc<Config>, cluster: Arc<Cluster>, topics: Topics, hidden_ends: Offsets) -> Result<Self> {
        let mut first = View { topics, ..View::default() };
        if !config.kafka.joins_group {
            first.owned = first.partitions(&first.topics.keys().cloned().collect()).map(|(at, _)| at).collect();
        }
        let (view, watched) = watch::channel(Arc::new(first));
        let ((commands, requests), (notes, noted)) = (mpsc::channel(), mpsc::channel());
        let fetcher = Fetcher::new(
            cluster.client.clone(),
            &config.group(),
            Shares::of(config.memory_limit),
            watched.clone(),
            commands.clone(),
        )?;
        std::thread::spawn(move || fetcher.run(&requests));
        let member = GroupMember {
            config,
            cluster: cluster.clone(),
            view,
            subscribed: BTreeSet::new(),
            unsent: Default::default(),
            transactions: OpenTransactions::default(),
        };
        Ok(Self {
            cluster,
            hidden_ends,
            view: watched,
            commands,
            notes,
            member: Some(std::thread::spawn(move || member.run(&noted))).into(),
        })
    }

    /// Commits the group's last offsets and leaves it, so that the others take over at once. It blocks.
    pub fn close(&self) {
        let _ = self.notes.send(MemberCommand::Close);
        let _ = self.member.lock().unwrap_or_else(PoisonError::into_inner).take().map(std::thread::JoinHandle::join);
    }
}

#[async_trait]
impl Sampler for Arc<Cluster> {
    async fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records> {
        let (cluster, at) = (self.clone(), at.clone());
        tokio::task::spawn_blocking(move || cluster.read_some(&at, from, count)).await?
    }
}

#[async_trait]
impl Sampler for KafkaSource {
    async fn sample(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records> {
        self.cluster.sample(at, from, count).await
    }
}

impl Cluster {
    fn read_some(&self, at: &TopicPartition, from: Offset, count: usize) -> Result<Records> {
        let consumer = plain_consumer(&self.client, &self.group, Shares::of(0), true)?;
        consumer.assign(&super::cluster::partition_list([(at.clone(), logical(Some(from)))])).map_err(Error::outage)?;
        let (mut records, deadline) = (Records::default(), Instant::now() + Duration::from_secs(10));
        while records.len() < count && records.memory_size() < MAX_SAMPLE_BYTES {
            match next_event(&consumer, Duration::from_millis(100)) {
                Some(Ok(message)) => push_message(&message, &mut records),
                Some(Err(rdkafka::error::KafkaError::PartitionEOF(_))) => break,
                Some(Err(error)) => return Err(consumer.context().explain(&at.to_string(), &error)),
                None if Instant::now() > deadline => {
                    return Err(Error::outage(format!("{at}: no record came within 10 seconds")));
                }
                None => {}
            }
        }
        Ok(records)
    }
}

/// Keeps the view and the subscription current, and commits the group's offsets.
struct GroupMember {
    config: Arc<Config>,
    cluster: Arc<Cluster>,
    view: watch::Sender<Arc<View>>,
    subscribed: BTreeSet<Arc<str>>,
    /// Acknowledged offsets, and pinned starts.
    unsent: [Offsets; 2],
    transactions: OpenTransactions,
}

impl GroupMember {
    fn run(mut self, notes: &mpsc::Receiver<MemberCommand>) {
        let (mut ranges_at, mut topics_at) = (Instant::now(), Instant::now());
        loop {
            self.follow_group();
            match notes.recv_timeout(Duration::from_millis(50)) {
                Ok(MemberCommand::Acknowledge(offsets)) => {
                    for (at, offset) in offsets.iter() {
                        self.unsent[0].set(&at, offset);
                    }
                }
                Ok(MemberCommand::PinStart(offsets)) => self.unsent[1].raise_to(&offsets),
                Ok(MemberCommand::SelectTopics(config)) => {
                    self.config = config;
                    self.refresh(true);
                }
                Ok(MemberCommand::Close) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if ranges_at.elapsed() >= RANGES_EVERY {
                let lists_topics = topics_at.elapsed() >= TOPICS_EVERY || self.view.borrow().trouble.is_some();
                self.refresh(lists_topics);
                self.commit();
                (ranges_at, topics_at) = (Instant::now(), if lists_topics { Instant::now() } else { topics_at });
            }
        }
        self.commit();
        self.cluster.consumer.unsubscribe();
    }

    fn commit(&mut self) {
        for pins_start in [true, false] {
            let offsets = &mut self.unsent[usize::from(pins_start)];
            if self.config.kafka.joins_group
                && !offsets.is_empty()
                && self.view.borrow().trouble.is_none()
                && self.cluster.commit(offsets, pins_start)
            {
                *offsets = Offsets::default();
            }
        }
    }

    fn refresh(&mut self, lists_topics: bool) {
        let known = self.view.borrow().topics.clone();
        let wants = |topic: &str| {
            self.config.report_missing_route(topic);
            self.config.wants(topic)
        };
        let list = || self.cluster.topics(wants);
        let topics = if lists_topics { list() } else { self.cluster.with_ranges(known).or_else(|_| list()) };
        let before = self.view.borrow().clone();
        // A member that may not join gets no partitions, and would wait in silence.
        let may_be_refused = self.config.kafka.joins_group && lists_topics && before.owned.is_empty();
        let topics =
            topics.and_then(|own| if may_be_refused { self.cluster.check_group(&own).map(|()| own) } else { Ok(own) });
        // The request for topic ids can time out alone, and the known ids then stay.
        let topics = topics.map(|mut topics| {
            for (name, topic) in topics.iter_mut().filter(|(_, topic)| topic.id.is_none()) {
                topic.id = before.topics.get(name).and_then(|known| known.id.clone());
            }
            topics
        });
        let open_transactions = match &topics {
            Ok(topics) if lists_topics => self
                .transactions
                .find(&self.cluster, topics)
                .inspect_err(|error| tracing::debug!("open transactions are unknown: {error}"))
                .ok(),
            _ => None,
        };
        let open_transactions = open_transactions.unwrap_or_else(|| before.open_transactions.clone());
        let is_same = before.trouble.is_none() && open_transactions == before.open_transactions;
        let view = match topics {
            Ok(topics) if is_same && topics == before.topics => return,
            Ok(topics) => View { topics, owned: before.owned.clone(), trouble: None, open_transactions },
            Err(cause) => View { trouble: Some(cause), ..View::clone(&before) },
        };
        self.view.send_replace(Arc::new(view));
    }

    /// Topics are matched here and subscribed to by name, so that a pattern means the same for Kafka and for a dump.
    fn follow_group(&mut self) {
        if !self.config.kafka.joins_group {
            return;
        }
        let topics: BTreeSet<Arc<str>> = self.view.borrow().topics.keys().cloned().collect();
        if topics != self.subscribed
            && !topics.is_empty()
            && self.cluster.consumer.subscribe(&topics.iter().map(AsRef::as_ref).collect::<Vec<_>>()).is_ok()
        {
            self.subscribed = topics;
        }
        let Ok(assignment) = self.cluster.consumer.assignment() else { return };
        let owned: BTreeSet<_> = assignment
            .elements()
            .iter()
            .map(|element| TopicPartition::new(element.topic(), element.partition()))
            .collect();
        self.view.send_if_modified(|view| (view.owned != owned).then(|| Arc::make_mut(view).owned = owned).is_some());
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn held_back(&self, topics: &BTreeSet<Arc<str>>) -> Option<Error> {
        let (at, end) = self.hidden_ends.iter().find(|(at, _)| topics.contains(&at.topic))?;
        Some(Error::stop(format!(
            "{at} has an open transaction, which holds back its records up to offset {end}; try again once its producer \
             has ended it"
        )))
    }

    fn select_topics(&self, config: Arc<Config>) {
        let _ = self.notes.send(MemberCommand::SelectTopics(config));
    }

    fn view(&self) -> watch::Receiver<Arc<View>> {
        self.view.clone()
    }

    fn read(&self, at: &TopicPartition, from: Option<Offset>, outbox: &Outbox) {
        let _ = self.commands.send(Command::read(at, from, outbox));
    }

    fn stop(&self, at: &TopicPartition, outbox: &Outbox) {
        let _ = self.commands.send(Command::Stop(at.clone(), outbox.clone()));
    }

    fn acknowledge(&self, offsets: Offsets) {
        let _ = self.notes.send(MemberCommand::Acknowledge(offsets));
    }

    async fn resolve_start(&self, topic: &Arc<str>, start: Start) -> Result<Offsets> {
        let partitions: Vec<_> = self.view.borrow().partitions(&[topic.clone()].into()).map(|(at, _)| at).collect();
        let cluster = self.cluster.clone();
        let offsets = tokio::task::spawn_blocking(move || cluster.resolve_start(&partitions, start)).await??;
        if start == Start::Latest {
            let _ = self.notes.send(MemberCommand::PinStart(offsets.clone()));
        }
        Ok(offsets)
    }

    fn cluster(&self) -> Option<Arc<Cluster>> {
        Some(self.cluster.clone())
    }

    async fn topic_id(&self, topic: &Arc<str>) -> Option<String> {
        let (cluster, topic) = (self.cluster.clone(), topic.clone());
        tokio::task::spawn_blocking(move || cluster.topic_ids(&[&topic]).remove(&*topic)).await.ok()?
    }

    async fn current(&self, topic: &Arc<str>) -> Result<Option<Topic>> {
        let (cluster, topic) = (self.cluster.clone(), topic.clone());
        tokio::task::spawn_blocking(move || Ok(cluster.topics(|name| *name == *topic)?.remove(&topic))).await?
    }
}
