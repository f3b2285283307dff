//! Takes a row and its key through the steps, one after another.

use std::borrow::Cow;

use super::convert::{cast, convert_time, is_placeholder, mask};
use super::facts::Facts;
use super::field::{Field, Part, Role, check_size, object, quoted};
use super::json_map;
use super::value::text_of;
use crate::change::Record;
use crate::config::{Action, Condition, Exclusions, Step, rewritten};
use crate::decode::context::Placeholder;
use crate::decode::fault::{Decoded, Fault, MAX_COLUMNS, MAX_MESSAGE_BYTES};

/// A step whose condition a record meets, with the topic's name as it is by then.
pub struct Chosen<'a> {
    pub step: &'a Step,
    topic: Cow<'a, str>,
}

/// None if the record is skipped. No condition looks at a record's key or value.
pub fn choose<'a>(steps: &'a [Step], topic: &'a str, record: &Record<'_>) -> Option<Vec<Chosen<'a>>> {
    let (mut chosen, mut topic) = (Vec::new(), Cow::Borrowed(topic));
    for step in steps {
        let is_met = match &step.condition {
            None => true,
            Some(Condition::TopicMatches(pattern, outcome)) => pattern.is_match(&topic) == *outcome,
            Some(Condition::HasHeader(name, outcome)) => {
                record.headers().any(|(own, _)| own == name.as_bytes()) == *outcome
            }
        };
        match &step.action {
            _ if !is_met => {}
            Action::Skip => return None,
            Action::RenameTopic(rewrite) => topic = Cow::Owned(rewritten(std::slice::from_ref(rewrite), &topic)),
            _ => chosen.push(Chosen { step, topic: topic.clone() }),
        }
    }
    Some(chosen)
}

/// A row on its way through the steps.
pub struct Row<'a> {
    pub value: Part<'a>,
    pub key: Part<'a>,
    /// How many fields the key has. If as many of the row's have `Role::Key`, those identify the row.
    pub key_width: usize,
}

pub enum Outcome<T> {
    Kept(T),
    /// With the warning that counts such records.
    Skipped(&'static str),
}

pub struct Run<'a> {
    pub steps: &'a [Chosen<'a>],
    pub facts: Facts<'a>,
    pub placeholder: &'a Placeholder,
    pub exclude: &'a Exclusions,
    /// Whether the table's key is the Kafka key.
    pub needs_key: bool,
    /// Whether a step puts the Kafka key into the row.
    pub stores_key: bool,
    /// Whether the rows are MongoDB's, whose schemas list only the fields that each has.
    pub has_documents: bool,
}

impl<'a> Run<'a> {
    pub fn apply(&self, mut row: Row<'a>) -> Decoded<Outcome<Row<'a>>> {
        for chosen in self.steps {
            let step = chosen.step;
            let is_about_key = step.is_on_key || matches!(step.action, Action::KeyFrom(_));
            if (is_about_key && !self.needs_key && !self.stores_key) || (step.is_on_key && row.key.is_null()) {
                continue;
            }
            match self.take(chosen, &mut row).map_err(|fault| fault.within(&step.label))? {
                Outcome::Skipped(warning) if !step.is_on_key => return Ok(Outcome::Skipped(warning)),
                _ => {}
            }
            let keeps_identity = matches!(step.action, Action::Extract(_)) && row.key_width == 1;
            if step.is_on_key && self.needs_key && !keeps_identity {
                forget_key(&mut row.value);
            }
        }
        row.value.require_struct().map_err(|fault| fault.within("after the steps"))?;
        Ok(Outcome::Kept(row))
    }

    fn take(&self, chosen: &Chosen<'a>, row: &mut Row<'a>) -> Decoded<Outcome<()>> {
        let step: &'a Step = chosen.step;
        let mut added = Vec::new();
        match &step.action {
            Action::KeyFrom(names) => self.key_from(names, row)?,
            Action::Add(columns) => added = self.facts.fields(columns, &chosen.topic, &row.key)?,
            _ => {}
        }
        let part = if step.is_on_key { &mut row.key } else { &mut row.value };
        let has_schema = part.has_schema;
        match &step.action {
            Action::Skip | Action::KeepEnvelope | Action::RenameTopic(_) | Action::KeyFrom(_) => {}
            Action::Add(_) => {
                for field in added {
                    part.require_struct()?;
                    part.put(field);
                }
            }
            Action::Cast(casts) => {
                for (name, to) in casts {
                    change(part, name, |field| cast(field, *to, has_schema, self.placeholder))?;
                }
            }
            Action::Timestamp(conversion) => {
                change(part, &conversion.field, |field| convert_time(field, conversion, has_schema, self.placeholder))?;
            }
            Action::Mask { fields, replacement } => {
                for name in fields {
                    change(part, name, |field| mask(field, replacement.as_deref()))?;
                }
            }
            Action::Select { include, exclude, rename } => select(part, include, exclude, rename)?,
            Action::Copy { from, .. } if self.exclude.hides(from) => {
                return Err(Fault::Refused(format!("{} copies {from:?}, which `exclude` or `mask` hides", step.label)));
            }
            Action::Copy { from, to } => copy(part, from, to, !has_schema || self.has_documents)?,
            Action::Flatten(delimiter) => {
                part.require_struct()?;
                let mut flat = Flat { fields: Vec::new(), name_bytes: 0, delimiter, placeholder: self.placeholder };
                for field in std::mem::take(&mut part.fields) {
                    flat.add(field)?;
                }
                part.fields = flat.fields;
            }
            Action::Extract(path) => {
                let found = part.descend(path.iter().map(String::as_str))?;
                let found = found.ok_or_else(|| Fault::bad(format_args!("it has no field {:?}", path.join("."))))?;
                *part = Part::of(&found, has_schema)?;
                if part.is_null() {
                    return Ok(Outcome::Skipped("records were skipped, since the field to extract is null in them"));
                }
            }
            Action::Hoist(name) => {
                if !part.is_single && part.fields.iter().any(|field| is_placeholder(field, self.placeholder)) {
                    return Err(lost_placeholder());
                }
                *part = Part { fields: vec![part.joined(name)?], is_single: false, has_schema };
            }
            Action::Dms => return unwrap_dms(part),
            Action::JsonToMap { is_one_column } => *part = json_map::parse(part, *is_one_column)?,
        }
        Ok(Outcome::Kept(()))
    }

    fn key_from(&self, names: &'a [String], row: &mut Row<'a>) -> Decoded<()> {
        row.value.require_struct()?;
        let mut fields = Vec::new();
        for name in names {
            fields.push(match row.value.field(name) {
                Some(field) => field.clone(),
                None if !row.value.has_schema && !self.needs_key => Field::new(name.as_str(), None, "null"),
                None => return Err(Fault::bad(format_args!("it has no field {name:?}"))),
            });
        }
        let is_same = fields.len() == row.key_width && fields.iter().all(|field| matches!(field.role, Role::Key(_)));
        row.key = Part { fields, is_single: false, has_schema: row.value.has_schema };
        if !self.needs_key || is_same {
            return Ok(());
        }
        forget_key(&mut row.value);
        row.key_width = names.len();
        // An update may change any column that is not in Debezium's own key, and need not say so.
        if self.facts.envelope.is_none() {
            mark_key(&mut row.value, names.iter().map(String::as_str));
        }
        Ok(())
    }
}

pub fn mark_key<'n>(row: &mut Part<'_>, names: impl Iterator<Item = &'n str>) {
    for (place, name) in names.enumerate() {
        if let Some(field) = row.fields.iter_mut().find(|field| field.name == name) {
            field.role = Role::Key(place);
        }
    }
}

fn forget_key(row: &mut Part<'_>) {
    for field in &mut row.fields {
        field.role = field.role.derived();
    }
}

/// Changes the field of that name, if there is one. An empty name asks for a value without fields.
fn change<'a>(part: &mut Part<'a>, name: &str, apply: impl Fn(&mut Field<'a>) -> Decoded<()>) -> Decoded<()> {
    if !name.is_empty() {
        part.require_struct()?;
    } else if !part.is_single {
        return Err(Fault::bad("it has fields, and the step names none"));
    }
    part.fields.iter_mut().filter(|field| field.name == name).try_for_each(apply)
}

fn select<'a>(
    part: &mut Part<'a>,
    include: &[String],
    exclude: &[String],
    rename: &'a [(String, String)],
) -> Decoded<()> {
    part.require_struct()?;
    part.fields.retain(|field| {
        let is_in = |names: &[String]| names.iter().any(|name| field.name == name.as_str());
        !is_in(exclude) && (include.is_empty() || is_in(include))
    });
    for field in &mut part.fields {
        if let Some((_, new)) = rename.iter().rfind(|(old, _)| field.name == old.as_str()) {
            field.name = Cow::Borrowed(new.as_str());
        }
    }
    Ok(())
}

fn copy<'a>(part: &mut Part<'a>, from: &str, to: &'a str, may_lack: bool) -> Decoded<()> {
    part.require_struct()?;
    let copied = match part.field(from) {
        Some(field) => Field { name: Cow::Borrowed(to), role: field.role.derived(), ..field.clone() },
        None if may_lack => Field::new(to, None, "null"),
        None => return Err(Fault::bad(format_args!("it has no field {from:?}"))),
    };
    part.put(copied);
    check_size(&part.fields)
}

/// The decoder finds a placeholder only where it is a whole column's value.
fn lost_placeholder() -> Fault {
    Fault::Undecided(
        "a field has a TOAST placeholder in place of its value, and the step would store that; leave the field out in an earlier step. REPLICA IDENTITY FULL avoids placeholders from then on".into(),
    )
}

struct Flat<'a> {
    fields: Vec<Field<'a>>,
    /// Each name repeats those of its structs, so the names can outgrow the record.
    name_bytes: usize,
    delimiter: &'a str,
    placeholder: &'a Placeholder,
}

impl<'a> Flat<'a> {
    fn add(&mut self, field: Field<'a>) -> Decoded<()> {
        if !field.is_struct() {
            self.fields.push(field);
            return if self.fields.len() > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { Ok(()) };
        }
        for member in field.members()? {
            if self.placeholder.is_text(&member.name) {
                return Err(lost_placeholder());
            }
            let name = format!("{}{}{}", field.name, self.delimiter, member.name);
            self.name_bytes += name.len();
            if self.name_bytes > MAX_MESSAGE_BYTES {
                return Err(Fault::too_large());
            }
            self.add(Field { name: Cow::Owned(name), role: field.role.derived(), ..member })?;
        }
        Ok(())
    }
}

/// The row is `data`, with a `_cdc` made from `metadata`.
fn unwrap_dms(part: &mut Part<'_>) -> Decoded<Outcome<()>> {
    if part.has_schema {
        return Err(Fault::bad("it has a schema, which the records of DMS do not"));
    }
    let structure = |name: &str| part.field(name).filter(|field| field.is_struct()).cloned();
    let (Some(data), Some(metadata)) = (structure("data"), structure("metadata")) else {
        return Ok(Outcome::Skipped("records without `data` and `metadata` were skipped, such as DMS's control ones"));
    };
    let metadata = Part::of(&metadata, false)?;
    let text = |name: &str| metadata.field(name).and_then(text_of);
    let op = match text("operation").as_deref() {
        Some("update") => "U",
        Some("delete") => "D",
        Some(_) => "I",
        None => return Err(Fault::bad("its `metadata` names no operation")),
    };
    let source = ["schema-name", "table-name"].map(|name| text(name).unwrap_or_else(|| "null".to_owned())).join(".");
    let time = metadata.field("timestamp").map_or("null", |field| &*field.json);
    let cdc = object(&[
        Field::new("op", None, quoted(op)),
        Field::new("ts", None, time),
        Field::new("source", None, quoted(&source)),
    ])?;
    *part = Part::of(&data, false)?;
    part.put(Field::new("_cdc", None, cdc));
    Ok(Outcome::Kept(()))
}
