//! Column types, and the one Arrow form that each has in memory.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};

use super::time::Unit;

/// The Arrow metadata key under which Parquet files carry Iceberg's field ids.
pub const FIELD_ID: &str = "PARQUET:field_id";

pub fn field_id(field: &Field) -> Option<i32> {
    field.metadata().get(FIELD_ID)?.parse().ok()
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnType {
    /// Only nulls so far. Stored as a string.
    Unknown,
    /// An object that has had no fields so far, which Parquet cannot hold. Stored as the text `{}`.
    EmptyStruct,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    Time,
    Timestamp {
        zoned: bool,
        nanos: bool,
    },
    String,
    Uuid,
    Fixed(i32),
    Binary,
    Struct(Vec<Column>),
    List(Box<ColumnType>),
    Map(Box<ColumnType>, Box<ColumnType>),
}

/// Where a column's type comes from, which decides how it may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeSource {
    /// Guessed from values: it grows to hold whatever comes.
    Inferred,
    /// From a schema: it changes only as Iceberg allows.
    Declared,
    /// From a setting: the table is rewritten to match.
    Configured,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub kind: ColumnType,
    pub type_source: TypeSource,
    /// Iceberg's field id, once a table has the column.
    pub id: Option<i32>,
    /// What the source's numbers count, where its schema says that they are times. Records without a schema need it.
    pub unit: Option<Unit>,
    /// Iceberg's `write-default` as one row, or why it cannot be used.
    pub write_default: Option<Result<ArrayRef, String>>,
}

impl Column {
    pub fn new(name: impl Into<String>, kind: ColumnType) -> Self {
        Self { name: name.into(), kind, type_source: TypeSource::Declared, id: None, unit: None, write_default: None }
    }

    pub fn inferred(name: impl Into<String>, kind: ColumnType) -> Self {
        Self { type_source: TypeSource::Inferred, ..Self::new(name, kind) }
    }
}

impl ColumnType {
    pub const TIMESTAMP: Self = Self::Timestamp { zoned: false, nanos: false };
    pub const TIMESTAMPTZ: Self = Self::Timestamp { zoned: true, nanos: false };

    pub fn is_nested(&self) -> bool {
        matches!(self, Self::Struct(_) | Self::List(_) | Self::Map(..))
    }

    /// Whether this type, or one inside it, satisfies `test`.
    pub fn contains(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::Struct(fields) => fields.iter().any(|field| field.kind.contains(test)),
                Self::List(element) => element.contains(test),
                Self::Map(key, value) => key.contains(test) || value.contains(test),
                _ => false,
            }
    }

    /// Where this type is among the fields of a struct that stands for an Avro union.
    pub fn branch_among(&self, fields: &[Column]) -> Option<usize> {
        const AVRO_TYPES: [&str; 9] = ["boolean", "int", "long", "float", "double", "string", "bytes", "array", "map"];
        let is_own =
            |field: &Column| AVRO_TYPES.contains(&&*field.name) && field.kind.arrow_type() == self.arrow_type();
        fields.iter().position(is_own)
    }

    /// How many Parquet columns it takes.
    pub fn leaf_count(&self) -> usize {
        match self {
            Self::Struct(fields) => fields.iter().map(|field| field.kind.leaf_count()).sum(),
            Self::List(element) => element.leaf_count(),
            Self::Map(key, value) => key.leaf_count() + value.leaf_count(),
            _ => 1,
        }
    }

    /// The smallest type that holds the values of two inferred types; in the end that is their JSON text.
    /// `longs_fit_doubles` says whether the whole numbers among them are exact as doubles.
    pub fn grown(&self, other: &Self, longs_fit_doubles: bool) -> Self {
        match (self, other) {
            (kind, Self::Unknown) | (Self::Unknown, kind) => kind.clone(),
            (kind @ Self::Struct(_), Self::EmptyStruct) | (Self::EmptyStruct, kind @ Self::Struct(_)) => kind.clone(),
            (Self::Struct(own), Self::Struct(theirs)) => {
                let mut fields = own.clone();
                for field in theirs {
                    match fields.iter_mut().find(|own| own.name == field.name) {
                        Some(own) => own.kind = own.kind.grown(&field.kind, longs_fit_doubles),
                        None => fields.push(field.clone()),
                    }
                }
                Self::Struct(fields)
            }
            (Self::List(own), Self::List(theirs)) => Self::List(Box::new(own.grown(theirs, longs_fit_doubles))),
            (Self::Long, Self::Int) | (Self::Int, Self::Long) => Self::Long,
            (Self::Long | Self::Int | Self::Float, Self::Double)
            | (Self::Double, Self::Long | Self::Int | Self::Float)
                if longs_fit_doubles =>
            {
                Self::Double
            }
            (own, theirs) if own == theirs => own.clone(),
            _ => Self::String,
        }
    }

    /// Everything but a map's key is nullable, and nothing carries a field id.
    pub fn arrow_type(&self) -> DataType {
        match self {
            Self::Unknown | Self::EmptyStruct | Self::String => DataType::Utf8,
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal { precision, scale } => DataType::Decimal128(*precision, scale.cast_signed()),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp { zoned, nanos } => DataType::Timestamp(
                if *nanos { TimeUnit::Nanosecond } else { TimeUnit::Microsecond },
                zoned.then(|| "+00:00".into()),
            ),
            Self::Uuid => DataType::FixedSizeBinary(16),
            Self::Fixed(length) => DataType::FixedSizeBinary(*length),
            Self::Binary => DataType::Binary,
            Self::Struct(columns) => DataType::Struct(Self::struct_fields(columns)),
            Self::List(element) => DataType::List(element.element_field()),
            Self::Map(key, value) => DataType::Map(Self::entries_field(key, value), false),
        }
    }

    pub fn struct_fields(columns: &[Column]) -> Fields {
        columns.iter().map(|column| Field::new(&column.name, column.kind.arrow_type(), true)).collect()
    }

    pub fn element_field(&self) -> FieldRef {
        Arc::new(Field::new("element", self.arrow_type(), true))
    }

    pub fn entry_fields(key: &Self, value: &Self) -> Fields {
        vec![Field::new("key", key.arrow_type(), false), Field::new("value", value.arrow_type(), true)].into()
    }

    pub fn entries_field(key: &Self, value: &Self) -> FieldRef {
        Arc::new(Field::new("key_value", DataType::Struct(Self::entry_fields(key, value)), false))
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(out, "decimal({precision},{scale})"),
            Self::Timestamp { zoned, nanos } => {
                write!(out, "timestamp{}{}", if *zoned { "tz" } else { "" }, if *nanos { "_ns" } else { "" })
            }
            Self::EmptyStruct => out.write_str("struct<>"),
            Self::Fixed(length) => write!(out, "fixed[{length}]"),
            Self::Struct(fields) => {
                let fields: Vec<String> =
                    fields.iter().map(|field| format!("{}: {}", field.name, field.kind)).collect();
                write!(out, "struct<{}>", fields.join(", "))
            }
            Self::List(element) => write!(out, "list<{element}>"),
            Self::Map(key, value) => write!(out, "map<{key}, {value}>"),
            simple => out.write_str(&format!("{simple:?}").to_lowercase()),
        }
    }
}
