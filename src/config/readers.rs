//! The delete formats, and which engine reads which.

use std::fmt;

use super::publish::PublishFormat;
use super::section::choose;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeleteFormat {
    Position,
    Vector,
    Equality,
    Rewrite,
}

impl DeleteFormat {
    pub const NAMES: [(&str, Self); 4] = [
        ("position", Self::Position),
        ("vector", Self::Vector),
        ("equality", Self::Equality),
        ("rewrite", Self::Rewrite),
    ];

    pub fn parse(text: &str) -> Result<Self, String> {
        choose(text, &Self::NAMES)
    }
}

impl PublishFormat {
    pub fn carries(self, deletes: DeleteFormat) -> bool {
        match self {
            Self::Delta => deletes != DeleteFormat::Equality,
            Self::Hudi => deletes == DeleteFormat::Rewrite,
        }
    }
}

impl fmt::Display for DeleteFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(Self::NAMES[*self as usize].0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Yes,
    No,
    Preview,
    Limited,
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Reader {
    pub name: &'static str,
    /// What the table must be published as, for one that does not read Iceberg.
    pub needs: Option<PublishFormat>,
    equality: Support,
    position: Support,
    vector: Support,
}

const fn reader(name: &'static str, equality: Support, position: Support, vector: Support) -> Reader {
    Reader { name, needs: None, equality, position, vector }
}

/// docs/engines.md dates these and gives their sources.
pub const READERS: [Reader; 16] = {
    use Support::{Limited, No, Preview, Unknown, Yes};
    [
        reader("athena", Yes, Yes, No),
        reader("bigquery", Limited, Yes, Preview),
        reader("clickhouse", Yes, Yes, Preview),
        reader("databricks", No, No, Yes),
        Reader { needs: Some(PublishFormat::Delta), ..reader("deltalake", No, Yes, Yes) },
        reader("dremio", Limited, Yes, Preview),
        reader("duckdb", Yes, Yes, Yes),
        reader("flink", Yes, Yes, Yes),
        Reader { needs: Some(PublishFormat::Hudi), ..reader("hudi", No, No, No) },
        reader("polars", No, Yes, Yes),
        reader("pyiceberg", No, Yes, Yes),
        reader("redshift", Unknown, Yes, Yes),
        reader("snowflake", No, Yes, Yes),
        reader("spark", Yes, Yes, Yes),
        reader("starrocks", Yes, Yes, No),
        reader("trino", Yes, Yes, Yes),
    ]
};

impl Reader {
    pub fn parse(text: &str) -> Result<Self, String> {
        choose(text, &READERS.map(|reader| (reader.name, reader)))
    }

    pub fn support(&self, format: DeleteFormat) -> Support {
        match format {
            DeleteFormat::Equality => self.equality,
            DeleteFormat::Position => self.position,
            DeleteFormat::Vector => self.vector,
            DeleteFormat::Rewrite => Support::Yes,
        }
    }
}

/// The readers that cannot be relied on for `format`, as text, if there are any.
pub fn unable_to_read(readers: &[Reader], format: DeleteFormat) -> Option<String> {
    let unable: Vec<&str> =
        readers.iter().filter(|reader| reader.support(format) != Support::Yes).map(|reader| reader.name).collect();
    (!unable.is_empty()).then(|| unable.join(" and "))
}

/// The cheapest format that all of `readers` read, and why.
pub fn pick_format(readers: &[Reader]) -> (DeleteFormat, String) {
    let mut reasons = Vec::new();
    let mut picked = DeleteFormat::Rewrite;
    for format in [DeleteFormat::Vector, DeleteFormat::Position] {
        let Some(unable) = unable_to_read(readers, format) else {
            picked = format;
            break;
        };
        reasons.push(format!("{unable} cannot read {format} deletes"));
    }
    let names: Vec<&str> = readers.iter().map(|reader| reader.name).collect();
    reasons.insert(0, format!("every reader ({}) reads it", names.join(", ")));
    (picked, reasons.join("; "))
}
