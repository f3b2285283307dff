//! What it takes to bring the Iceberg table to a version. It reads the footers of new files, and writes nothing.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{DataFileBuilder, NameMapping, NestedFieldRef};

use super::file::describe;
use super::schema::{Layout, Stray, needs_new_table};
use super::version::{SourceFile, SourceVersion};
use crate::error::Result;
use crate::storage::Store;
use crate::table::{Entry, LiveRows, NAME_MAPPING, ParquetFile, StoredFile, Table};

const CONCURRENT_FOOTERS: usize = 32;

pub struct Plan {
    pub version: SourceVersion,
    pub layout: Layout,
    /// Each with its place among the version's files.
    pub added: Vec<(usize, DataFileBuilder)>,
    /// The files that stay, and whose deleted rows have changed.
    pub marked: Vec<(usize, Arc<Entry>)>,
    /// Data files, and the delete files of those and of `marked`.
    pub removed: Vec<Arc<Entry>>,
}

/// Iceberg cannot change the spec together with the files, and a reader in between would see neither version.
fn check_partitions(table: &Table, fields: &[NestedFieldRef]) -> Result<()> {
    let sources = table.metadata().default_partition_spec().fields().iter();
    let sources = sources.map(|own| table.schema().field_by_id(own.source_id).map(|own| (own.id, &own.field_type)));
    match sources.eq(fields.iter().map(|own| Some((own.id, &own.field_type)))) {
        true => Ok(()),
        false => Err(needs_new_table("its partition columns or their types have changed")),
    }
}

async fn inspect(
    store: &Arc<dyn Store>,
    (layout, partition_fields): (&Layout, &[NestedFieldRef]),
    (at, file): (usize, &SourceFile),
) -> Result<Option<(usize, (DataFileBuilder, Vec<Stray>))>> {
    let footer = ParquetFile::open(StoredFile::new(store, &file.uri, file.bytes)).await?;
    let described = (footer.rows() > 0).then(|| describe(layout, partition_fields, file, &footer));
    Ok(described.transpose().map_err(|error| error.at(&file.uri))?.map(|own| (at, own)))
}

impl Plan {
    /// `table` is none until it has a snapshot, and `live` has that snapshot's rows.
    pub async fn of(
        version: SourceVersion,
        store: &Arc<dyn Store>,
        table: Option<&Table>,
        live: &LiveRows,
    ) -> Result<Self> {
        let mapping = table.and_then(|own| own.metadata().properties().get(NAME_MAPPING));
        let mapping: Option<NameMapping> = mapping.map(|json| json.parse()).transpose()?;
        let mut layout = Layout::of(&version, mapping.as_ref().map_or(&[], NameMapping::fields))?;
        let named = |name: &String| layout.schema.as_struct().field_by_name(name).cloned();
        let partition_fields: Vec<NestedFieldRef> = version.partition_columns.iter().filter_map(named).collect();
        table.map_or(Ok(()), |table| check_partitions(table, &partition_fields))?;

        // A file that was readable need not be so once a column has changed its type, or has come back.
        let is_changed = |table: &Table, id: &i32| {
            let own = layout.schema.field_by_id(*id).map(|own| &*own.field_type).filter(|own| own.is_primitive());
            let before = table.schema().field_by_id(*id).map(|own| &*own.field_type);
            own.is_some() && before != own && (before.is_some() || *id <= table.metadata().last_column_id())
        };
        let checks_all = table.is_some_and(|own| layout.names.keys().any(|id| is_changed(own, id)));
        let is_new = |file: &SourceFile| live.slot_of(&file.uri).is_none();
        let inspected = version.files.iter().enumerate().filter(|(_, file)| checks_all || is_new(file));
        let reads: Vec<_> = inspected.map(|file| inspect(store, (&layout, &partition_fields), file)).collect();
        let added: Vec<_> = futures::stream::iter(reads).buffered(CONCURRENT_FOOTERS).try_collect().await?;
        layout.map_strays(&added.iter().flatten().flat_map(|(_, (_, strays))| strays).cloned().collect());
        let added = added.into_iter().flatten().map(|(at, (file, _))| (at, file));
        let added = added.filter(|(at, _)| is_new(&version.files[*at])).collect();

        let (mut marked, mut kept, mut unchanged) = (Vec::new(), HashSet::new(), HashSet::new());
        for (at, file) in version.files.iter().enumerate() {
            let Some(known) = live.slot_of(&file.uri).map(|slot| &live.files[&slot]) else { continue };
            kept.insert(file.uri.as_str());
            match known.deleted == *file.deleted {
                true => _ = unchanged.insert(file.uri.as_str()),
                false => marked.push((at, known.entry.clone())),
            }
        }
        let data = live.files.values().map(|file| &file.entry).filter(|entry| !kept.contains(entry.path()));
        let deletes = live.deletes.iter().filter(|own| own.target().is_none_or(|path| !unchanged.contains(&*path)));
        let removed = data.chain(deletes).cloned().collect();
        Ok(Self { version, layout, added, marked, removed })
    }
}
