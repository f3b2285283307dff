//! A record's key or value while the steps work on it: named fields, each as JSON text with its type.
//!
//! A field that no step reads is copied as it was written, so it decodes as it would without the steps.

use std::borrow::Cow;
use std::collections::HashSet;

use crate::change::ColumnType;
use crate::decode::cursor::Cursor;
use crate::decode::declared::DeclaredField;
use crate::decode::fault::{Decoded, Fault, MAX_COLUMNS, MAX_MESSAGE_BYTES};
use crate::decode::json::not_in_schema;
use crate::decode::shape::Shape;
use crate::error::excerpt;

/// What a field has to do with the Kafka key.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Data,
    /// The key has its value, at this place.
    Key(usize),
    /// It is the same in every record of a key.
    Stable,
}

impl Role {
    /// For a value that is computed from this one.
    pub fn derived(self) -> Self {
        if self == Self::Data { self } else { Self::Stable }
    }
}

#[derive(Clone)]
pub struct Field<'a> {
    pub name: Cow<'a, str>,
    /// Without a schema, only a time that a step has made has one.
    pub shape: Option<Cow<'a, Shape>>,
    /// Valid JSON without white space around it.
    pub json: Cow<'a, str>,
    pub role: Role,
    pub declared: Option<&'a DeclaredField>,
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Connect knows only its own logical types, and takes Debezium's for what they are on the wire.
fn as_in_a_sink(shape: &Shape) -> &Shape {
    if let Shape::Either { sinks, .. } = shape { sinks } else { shape }
}

/// The members of an object. With a shape they are all of its fields, also where the object is null.
pub fn split<'a>(json: &'a str, shape: Option<&'a Shape>) -> Decoded<Vec<Field<'a>>> {
    let mut fields = Vec::new();
    for (name, own) in shape.map_or(&[][..], |shape| as_in_a_sink(shape).fields()) {
        fields.push(Field::new(name.as_str(), Some(Cow::Borrowed(own)), "null"));
    }
    if json == "null" {
        return Ok(fields);
    }
    let (mut cursor, mut next) = (Cursor::new(json), 0);
    cursor.members(|cursor, name| {
        let value = cursor.skip()?;
        if shape.is_none() {
            fields.push(Field::new(name, None, value));
        } else {
            let found = (next..fields.len()).chain(0..next).find(|at| fields[*at].name == name);
            let at = found.ok_or_else(|| not_in_schema(&name))?;
            fields[at].json = Cow::Borrowed(value);
            next = at + 1;
        }
        if fields.len() > MAX_COLUMNS { Err(Fault::too_many_columns()) } else { Ok(()) }
    })?;
    cursor.end().map(|()| fields)
}

/// The elements of an array.
pub fn items(json: &str) -> Decoded<Vec<&str>> {
    let mut found = Vec::new();
    Cursor::new(json).items(|cursor| cursor.skip().map(|item| found.push(item)))?;
    Ok(found)
}

pub fn object(fields: &[Field<'_>]) -> Decoded<String> {
    check_size(fields)?;
    let (mut text, mut names) = (String::from("{"), HashSet::new());
    for field in fields {
        if !names.insert(&*field.name) {
            return Err(field.fault("another field has the same name"));
        }
        let comma = if names.len() > 1 { "," } else { "" };
        text.extend([comma, quoted(&field.name).as_str(), ":", &*field.json]);
    }
    text.push('}');
    Ok(text)
}

/// The limits on a record hold for what the steps make of it too.
pub fn check_size(fields: &[Field<'_>]) -> Decoded<()> {
    let bytes: usize = fields.iter().map(|field| field.name.len() + field.json.len()).sum();
    if fields.len() > MAX_COLUMNS {
        return Err(Fault::too_many_columns());
    }
    if bytes > MAX_MESSAGE_BYTES { Err(Fault::too_large()) } else { Ok(()) }
}

/// A field without a type is left open, to be inferred.
pub fn struct_of(fields: &[Field<'_>]) -> Shape {
    let shape = |field: &Field<'_>| field.shape.as_deref().cloned().unwrap_or(Shape::plain(ColumnType::Unknown));
    Shape::Struct(fields.iter().map(|field| (field.name.to_string(), shape(field))).collect())
}

impl<'a> Field<'a> {
    pub fn new(name: impl Into<Cow<'a, str>>, shape: Option<Cow<'a, Shape>>, json: impl Into<Cow<'a, str>>) -> Self {
        Self { name: name.into(), shape, json: json.into(), role: Role::Data, declared: None }
    }

    fn into_owned<'b>(self) -> Field<'b> {
        let shape = self.shape.map(|shape| Cow::Owned(shape.into_owned()));
        Field::new(self.name.into_owned(), shape, self.json.into_owned())
    }

    /// Gives it a value that is computed from the one that it had.
    pub fn set(&mut self, shape: Option<Cow<'a, Shape>>, json: String) {
        self.shape = shape;
        self.json = Cow::Owned(json);
        self.role = self.role.derived();
        self.declared = None;
    }

    /// Its type as Connect's transforms see it.
    pub fn sink_shape(&self) -> Option<&Shape> {
        self.shape.as_deref().map(as_in_a_sink)
    }

    pub fn is_null(&self) -> bool {
        self.json == "null"
    }

    pub fn is_struct(&self) -> bool {
        self.sink_shape().map_or(self.json.starts_with('{'), |shape| matches!(shape, Shape::Struct(_)))
    }

    /// For a struct.
    pub fn members(&self) -> Decoded<Vec<Self>> {
        match (&self.json, &self.shape) {
            (&Cow::Borrowed(json), &None) => split(json, None),
            (&Cow::Borrowed(json), &Some(Cow::Borrowed(shape))) => split(json, Some(shape)),
            _ => Ok(split(&self.json, self.shape.as_deref())?.into_iter().map(|field| field.into_owned()).collect()),
        }
    }

    /// The cause must not quote the value, which may be one that is to be hidden.
    pub fn fault(&self, cause: impl std::fmt::Display) -> Fault {
        if self.name.is_empty() {
            return Fault::bad(cause);
        }
        Fault::bad(format_args!("field {:?}: {cause}", excerpt(&self.name, 100)))
    }
}

/// A record's key or its value.
#[derive(Clone)]
pub struct Part<'a> {
    pub fields: Vec<Field<'a>>,
    /// If it is null or not a struct, it has one field, with an empty name.
    pub is_single: bool,
    pub has_schema: bool,
}

impl<'a> Part<'a> {
    pub fn of(whole: &Field<'a>, has_schema: bool) -> Decoded<Self> {
        let is_single = whole.is_null() || !whole.is_struct();
        let fields =
            if is_single { vec![Field { name: Cow::Borrowed(""), ..whole.clone() }] } else { whole.members()? };
        Ok(Self { fields, is_single, has_schema })
    }

    pub fn is_null(&self) -> bool {
        self.is_single && self.fields.iter().all(Field::is_null)
    }

    pub fn require_struct(&self) -> Decoded<()> {
        if self.is_single { Err(Fault::bad("it is a single value, where fields are needed")) } else { Ok(()) }
    }

    /// Of two members with one name the later counts, as in the decoder.
    pub fn field(&self, name: &str) -> Option<&Field<'a>> {
        self.fields.iter().rfind(|field| field.name == name)
    }

    /// The field that these names lead to. Below a null without a schema there is only another null.
    pub fn descend<'n>(&self, mut names: impl Iterator<Item = &'n str>) -> Decoded<Option<Field<'a>>> {
        let mut found = names.next().and_then(|name| self.field(name)).cloned();
        for name in names {
            found = match found {
                Some(parent) if parent.is_struct() => parent.members()?.into_iter().rfind(|own| own.name == name),
                other => other.filter(Field::is_null),
            };
        }
        Ok(found)
    }

    /// Adds the field at the end, in place of any that has its name.
    pub fn put(&mut self, field: Field<'a>) {
        self.fields.retain(|own| own.name != field.name);
        self.fields.push(field);
    }

    /// All of it as one field.
    pub fn joined(&self, name: &'a str) -> Decoded<Field<'a>> {
        if let ([only], true) = (self.fields.as_slice(), self.is_single) {
            return Ok(Field { name: Cow::Borrowed(name), ..only.clone() });
        }
        if !self.has_schema && self.fields.iter().any(|field| field.shape.is_some()) {
            return Err(Fault::Refused("without a schema, a time that a step has made cannot go into a struct".into()));
        }
        let shape = self.has_schema.then(|| Cow::Owned(struct_of(&self.fields)));
        Ok(Field::new(name, shape, object(&self.fields)?))
    }
}
