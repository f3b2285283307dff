//! Selects and rewrites the rows that a table has, staged ones included.

use arrow::array::{Array, ArrayRef, AsArray};

use super::deletes::Touched;
use super::doubts::split_off;
use super::round::{Draft, Round};
use super::sources;
use crate::changelog::rows::source_table;
use crate::config::{DELETED_COLUMN, MetadataColumn, SOURCE_TABLE_COLUMN, VALID_TO};
use crate::error::Result;
use crate::table::{FileReader, LiveFile, Selection, TableWriter, rewrite};

impl Round<'_> {
    pub async fn all_rows(&mut self) -> Result<Touched> {
        let files = self.live().await?.files.iter().filter(|(_, file)| file.live_rows() > 0);
        Ok(files.map(|(slot, file)| (*slot, file.live_positions())).collect())
    }

    /// Those of `rows` whose value in a column passes the test. None do in a column that the table lacks.
    pub async fn rows_where(
        &mut self,
        rows: &Touched,
        name: &str,
        test: impl Fn(&dyn Array, usize) -> bool,
    ) -> Result<Touched> {
        let (table, mut found) = (self.table, Touched::new());
        let Some(column) = self.columns.iter().find(|column| column.name == name) else { return Ok(found) };
        let live = self.live().await?;
        for (slot, positions) in rows {
            let selection = Selection::Only(positions);
            let mut reader =
                FileReader::open(table, &live.files[slot].entry, std::slice::from_ref(column), selection).await?;
            let mut positions = positions.iter();
            while let Some(arrays) = reader.next().await? {
                for (_, position) in (0..arrays[0].len()).zip(&mut positions).filter(|(row, _)| test(&arrays[0], *row))
                {
                    found.entry(*slot).or_default().insert(position);
                }
            }
        }
        Ok(found)
    }

    /// The rows of one source table, by the name of its memory.
    pub async fn rows_of(&mut self, name: &str) -> Result<Touched> {
        let has_text = |text: String| {
            move |array: &dyn Array, row| array.is_valid(row) && array.as_string::<i32>().value(row) == text
        };
        let (topic, mut rows) = (sources::topic_of(name), self.all_rows().await?);
        if self.settings.keyed_by_topic() {
            rows = self.rows_where(&rows, MetadataColumn::Topic.column_name(), has_text(topic.to_owned())).await?;
        }
        match self
            .memory
            .get(name)
            .and_then(|memory| memory.source.as_deref())
            .filter(|_| sources::has_several(self.memory, topic))
        {
            Some(source) => self.rows_where(&rows, SOURCE_TABLE_COLUMN, has_text(source_table(source))).await,
            None => Ok(rows),
        }
    }

    /// The same without those that the source no longer has: soft-deleted ones, and earlier versions.
    pub async fn current_rows_of(&mut self, name: &str) -> Result<Touched> {
        let mut rows = self.rows_of(name).await?;
        rows = self.without_past_versions(rows).await?;
        if self.settings.soft_deletes {
            let is_set = |array: &dyn Array, row| array.is_valid(row) && array.as_boolean().value(row);
            let deleted = self.rows_where(&rows, DELETED_COLUMN, is_set).await?;
            split_off(&mut rows, &deleted);
        }
        Ok(rows)
    }

    pub async fn without_past_versions(&mut self, rows: Touched) -> Result<Touched> {
        match self.profile.keeps_versions {
            true => self.rows_where(&rows, VALID_TO, |array, row| array.is_null(row)).await,
            false => Ok(rows),
        }
    }

    /// Stages copies of `rows` in their place. A copy of a row that is in doubt is in doubt too.
    pub async fn rewrite(
        &mut self,
        rows: Touched,
        convert: &(dyn Fn(Vec<ArrayRef>) -> Result<Vec<ArrayRef>> + Sync),
    ) -> Result<()> {
        // Rows with the same doubts go to the same files, since writing does not keep their order.
        let mut groups = vec![(Vec::new(), rows)];
        for (doubt, doubted) in self.staged.doubts.of_rows() {
            for at in 0..groups.len() {
                let shared = split_off(&mut groups[at].1, doubted);
                if !shared.is_empty() {
                    groups.push(([groups[at].0.as_slice(), std::slice::from_ref(doubt)].concat(), shared));
                }
            }
        }
        for (doubts, rows) in groups.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            let (table, live) = (self.table, &self.index().await?.live);
            let only = |(slot, positions)| {
                let file: &LiveFile = &live.files[slot];
                LiveFile { entry: file.entry.clone(), deleted: (&file.deleted | file.live_positions()) - positions }
            };
            let files: Vec<LiveFile> = rows.iter().map(only).collect();
            let mut writer = TableWriter::new(table, table.schema().clone(), table.is_version_3())?;
            rewrite::copy_into(&mut writer, table, &files.iter().collect::<Vec<_>>(), convert).await?;
            let copies =
                self.stage(Draft { deleted: rows, written: writer.finish().await?, ..Draft::default() }).await?;
            for doubt in doubts {
                self.staged.doubts.add_rows(doubt, &copies);
            }
        }
        Ok(())
    }
}
