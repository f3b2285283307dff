//! What a connector's transforms do between them, and the layout that does the same.
//!
//! A chain that only unwraps and adds columns needs no steps, and its records are decoded without being rewritten.

use toml::Table;

use crate::connect::settings::keys::Keys;

/// What a step asks of the layout.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// `layout.added` and `layout.topic_rewrites` can take its place.
    Nothing,
    Steps,
    /// It changes the Kafka key, and is left out where that changes no row.
    Key,
    /// The same, and it reads the row.
    KeyFromRow,
}

struct Planned {
    /// The transform's `type` key.
    key: String,
    settings: Table,
    need: Need,
    /// Whether it reads an envelope that is unwrapped later. Steps see only the row.
    reads_envelope: bool,
}

/// A field of the row whose meaning is known.
#[derive(Clone)]
struct Known {
    path: Vec<String>,
    /// As `layout.added` spells it.
    fact: String,
    /// Otherwise the record has it already, if it is one of Debezium's.
    is_added: bool,
    /// The routers before it was added.
    rewrites: Vec<String>,
}

#[derive(Default)]
pub struct Chain {
    pub unwraps: bool,
    pub drops_deletes: bool,
    pub reads_text: bool,
    /// Whether the value may be something else than a struct by now.
    pub is_single_value: bool,
    pub has_changed_rows: bool,
    pub has_dotted_columns: bool,
    pub adds_headers: bool,
    pub needs_steps: bool,
    /// As `layout.documents` and `layout.added` spell them.
    pub documents: Option<&'static str>,
    pub added: Vec<String>,
    steps: Vec<Planned>,
    known: Vec<Known>,
    /// The routers so far. One that has a predicate is none.
    routers: Vec<Option<String>>,
    /// The keys of those whose topic nothing has used yet.
    unused_routers: Vec<String>,
    /// The routers before the first transform that stores the topic.
    stored_topic: Option<Vec<String>>,
}

impl Chain {
    pub fn new(reads_text: bool) -> Self {
        let table_name = |path: &str| Known {
            path: path.split('.').map(String::from).collect(),
            fact: "field:source.table".to_owned(),
            is_added: false,
            rewrites: Vec::new(),
        };
        let known = ["__table", "__source_table", "source.table"].map(table_name).to_vec();
        Self { reads_text, is_single_value: reads_text, known, ..Self::default() }
    }

    fn find(&self, path: &str) -> Option<&Known> {
        self.known.iter().find(|known| known.path.join(".") == path)
    }

    pub fn fact_of(&self, path: &str) -> Option<&str> {
        self.find(path).map(|known| known.fact.as_str())
    }

    pub fn is_added(&self, path: &str) -> bool {
        self.find(path).is_some_and(|known| known.is_added)
    }

    pub fn note_fact(&mut self, path: &[&str], fact: &str) {
        let rewrites: Option<Vec<String>> = self.routers.iter().cloned().collect();
        if fact != "topic" || rewrites.is_some() {
            let path = path.iter().copied().map(String::from).collect();
            self.known.push(Known {
                path,
                fact: fact.to_owned(),
                is_added: true,
                rewrites: rewrites.unwrap_or_default(),
            });
        }
    }

    /// Under a condition, only what stays in its place is still known.
    pub fn follow(&mut self, is_conditional: bool, moved: impl Fn(&[String]) -> Option<Vec<String>>) {
        for known in std::mem::take(&mut self.known) {
            if let Some(path) = moved(&known.path).filter(|path| !is_conditional || *path == known.path) {
                self.known.push(Known { path, ..known });
            }
        }
    }

    pub fn copy(&mut self, from: &str, to: &str) {
        let is_copied = |known: &&Known| known.path.first().is_some_and(|name| name == from);
        let copies: Vec<Known> = self.known.iter().filter(is_copied).cloned().collect();
        for mut copy in copies {
            copy.path[0] = to.to_owned();
            self.known.push(copy);
        }
    }

    pub fn push(&mut self, key: String, settings: Table, need: Need) {
        self.steps.push(Planned { key, settings, need, reads_envelope: false });
    }

    pub fn unwrap_envelope(&mut self) {
        self.unwraps = true;
        self.known.retain(|known| known.path.len() == 1);
        for step in &mut self.steps {
            step.reads_envelope = step.need == Need::KeyFromRow;
        }
    }

    /// Returns whether an earlier transform has changed the key.
    pub fn store_key(&mut self) -> bool {
        let mut is_changed = false;
        for step in &mut self.steps {
            if matches!(step.need, Need::Key | Need::KeyFromRow) || step.settings.contains_key("on") {
                (step.need, is_changed) = (Need::Steps, true);
            }
        }
        is_changed
    }

    pub fn rename_topic(&mut self, key: String, rewrite: Option<String>) {
        self.routers.push(rewrite);
        self.unused_routers.push(key);
    }

    pub fn use_topic(&mut self) {
        self.unused_routers.clear();
    }

    pub fn store_topic(&mut self) {
        self.use_topic();
        let rewrites: Option<Vec<String>> = self.routers.iter().cloned().collect();
        self.stored_topic = self.stored_topic.take().or_else(|| rewrites.clone());
        self.needs_steps |= rewrites.is_none() || rewrites != self.stored_topic;
    }

    /// `may_need_key` says whether a table may be upserted by its Kafka key.
    pub fn write(mut self, keys: &mut Keys<'_>, may_need_key: bool, route_field: Option<&str>) {
        for key in &self.unused_routers {
            keys.note(key, "no later transform puts the topic into a field, and the sink routes only by fields");
        }
        let mut steps = Vec::new();
        for step in std::mem::take(&mut self.steps) {
            if matches!(step.need, Need::Key | Need::KeyFromRow) && !may_need_key {
                keys.note(&step.key, "it changes only the Kafka key, which is neither stored nor the table's key");
                continue;
            }
            if step.reads_envelope {
                keys.refuse(&step.key, "Frazil cannot make a key of an envelope's fields; put it after the unwrapping");
            }
            self.needs_steps |= step.need != Need::Nothing;
            steps.push(step.settings);
        }
        let rows = match (self.reads_text, self.unwraps) {
            (true, _) => "text",
            (false, true) => "unwrapped",
            (false, false) => "record",
        };
        keys.set(&["defaults", "layout", "rows"], rows);
        if let Some(arrays) = self.documents {
            keys.set(&["defaults", "layout", "documents"], arrays);
        }
        let rewrites = if self.needs_steps || self.documents.is_some() {
            // Leading zeros keep ten or more in order where they are printed.
            let width = steps.len().to_string().len();
            for (number, settings) in (1_usize..).zip(steps) {
                keys.set(&["defaults", "layout", "steps", &format!("{number:0width$}")], settings);
            }
            let routed = route_field.and_then(|field| self.find(field)).filter(|known| known.fact == "topic");
            routed.map(|known| known.rewrites.clone())
        } else {
            if !self.added.is_empty() {
                keys.set(&["defaults", "layout", "added"], self.added);
            }
            self.stored_topic
        };
        if let Some(rewrites) = rewrites.filter(|rewrites| !rewrites.is_empty()) {
            keys.set(&["defaults", "layout", "topic_rewrites"], rewrites);
        }
    }
}
