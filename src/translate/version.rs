//! One version of a source table, in terms that both formats share.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use roaring::RoaringBitmap;

use crate::change::Column;
use crate::error::Error;

pub struct SourceFile {
    pub uri: String,
    pub bytes: u64,
    /// One row for each partition column.
    pub partition: Vec<ArrayRef>,
    pub deleted: Arc<RoaringBitmap>,
}

pub struct SourceVersion {
    /// A Delta version, or a Hudi instant.
    pub name: String,
    /// With the source's own ids, where it has any.
    pub columns: Vec<Column>,
    /// The names that files have for a column, by its id. One without an id has its own.
    pub stored_names: HashMap<i32, Vec<String>>,
    /// Whether its files carry those ids as Parquet's field ids, as with Delta's column mapping.
    pub has_ids_in_files: bool,
    pub partition_columns: Vec<String>,
    pub files: Vec<SourceFile>,
}

pub fn cannot_carry(what: impl std::fmt::Display) -> Error {
    Error::stop(format!("Iceberg cannot carry {what}"))
}
