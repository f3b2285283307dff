//! Carries a change of the source's schema out: on the stored rows, and on events that were made before it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar, StringArray, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Decimal128Type};

use super::deletes::Touched;
use super::doubts::{Doubt, add_to};
use super::round::Round;
use super::schema_diff::ColumnChange;
use super::sources;
use crate::change::{Cause, Column, ColumnType, Event, Op, cast_to_column};
use crate::changelog::Window;
use crate::changelog::rows::source_table;
use crate::changelog::schemas::Schemas;
use crate::config::SOURCE_TABLE_COLUMN;
use crate::error::Result;

/// The rows in `mask`, or all, after the changes.
fn apply(
    changes: &[ColumnChange],
    (columns, schemas): (&[Column], &Schemas),
    mut arrays: Vec<ArrayRef>,
    mask: Option<&BooleanArray>,
) -> Result<Vec<ArrayRef>> {
    let rows = arrays.first().map_or(0, |array| array.len());
    let everywhere = BooleanArray::from(vec![true; rows]);
    let (mask, place) =
        (mask.unwrap_or(&everywhere), |name: &str| columns.iter().position(|column| column.name == name));
    // A timestamp's last digits go where it goes.
    let with_nanos = |name: &str| {
        let is_timestamp = place(name).is_some_and(|at| matches!(columns[at].kind, ColumnType::Timestamp { .. }));
        let beside = format!("{name}_nanos");
        let is_the_sources = schemas.values().flat_map(|schema| &schema.columns).any(|column| column.name == beside);
        [place(name), place(&beside).filter(|_| is_timestamp && !is_the_sources)]
    };
    let set = |arrays: &mut [ArrayRef], at: usize, values: Option<ArrayRef>| -> Result<()> {
        let values = values.unwrap_or_else(|| new_null_array(arrays[at].data_type(), rows));
        arrays[at] = zip(mask, &cast_to_column(&values, &columns[at])?, &arrays[at])?;
        Ok(())
    };
    for change in changes {
        match change {
            ColumnChange::Dropped(name) => {
                with_nanos(name).into_iter().flatten().try_for_each(|at| set(&mut arrays, at, None))?
            }
            ColumnChange::Renamed { from, to } => {
                for (from, to) in
                    with_nanos(from).into_iter().zip(with_nanos(to)).filter_map(|(from, to)| Some((from?, to)))
                {
                    let values = arrays[from].clone();
                    to.map_or(Ok(()), |to| set(&mut arrays, to, Some(values)))?;
                    set(&mut arrays, from, None)?;
                }
            }
            ColumnChange::Filled { name, value } => {
                let Some(at) = place(name) else { continue };
                let text: ArrayRef = Arc::new(StringArray::from(vec![value.as_str()]));
                arrays[at] = zip(mask, &Scalar::new(cast_to_column(&text, &columns[at])?), &arrays[at])?;
            }
            ColumnChange::Replaced { .. }
            | ColumnChange::Retyped { .. }
            | ColumnChange::Rounded { .. }
            | ColumnChange::Unknown { .. } => {}
        }
    }
    Ok(arrays)
}

/// Whether the source may have changed a value when it kept only so many digits of its fraction.
fn may_be_rounded(array: &dyn Array, row: usize, digits: u8) -> bool {
    array.is_valid(row)
        && match array.data_type() {
            DataType::Decimal128(_, scale) => {
                let step = 10_i128.pow(scale.unsigned_abs().saturating_sub(digits).into());
                array.as_primitive::<Decimal128Type>().value(row) % step != 0
            }
            _ => true,
        }
}

/// The columns that an event lacks, as they are called after the changes.
fn lacking_after(event: &Event, changes: &[ColumnChange]) -> Vec<String> {
    let mut names = event.unavailable().to_vec();
    for change in changes {
        match change {
            ColumnChange::Dropped(name) if event.op.writes_row() => names.retain(|own| own != name),
            ColumnChange::Renamed { from, to } if event.op.writes_row() && names.contains(from) => {
                names.retain(|own| own != from);
                names.push(to.clone());
            }
            ColumnChange::Unknown { name, .. } if event.op.writes_row() => names.push(name.clone()),
            _ => {}
        }
    }
    names
}

impl Round<'_> {
    /// Gives the window's events from `first` on the present schema. Returns those with a former Kafka key, and whether
    /// each still names its row.
    pub fn translate(&self, window: &mut Window, first: usize) -> Result<Vec<(usize, bool)>> {
        let (context, mut former) = (self.context(), Vec::new());
        let mut groups: Vec<(usize, Vec<ColumnChange>, Vec<bool>)> = Vec::new();
        let mut memory = (None, None);
        for (at, event) in window.events.iter_mut().enumerate().skip(first).filter(|(_, event)| event.schema.is_some())
        {
            if memory.0.as_ref().is_none_or(|(topic, source)| (topic, source) != (&event.at.topic, &event.source)) {
                memory = (
                    Some((event.at.topic.clone(), event.source.clone())),
                    self.memory.get(&sources::name_of(self.memory, event)),
                );
            }
            let mut changes = memory.1.map(|memory| context.changes_since(event, memory)).unwrap_or_default();
            // A version keeps a dropped column's value.
            changes.retain(|change| !self.profile.keeps_versions || !matches!(change, ColumnChange::Dropped(_)));
            former.extend(context.other_key(event).map(|key| (at, context.is_identifiable(event, &key, &changes))));
            if changes.is_empty() {
                continue;
            }
            event.unavailable =
                Some(Arc::<[String]>::from(lacking_after(event, &changes))).filter(|names| !names.is_empty());
            let (batch, row) = window.places[at];
            let own =
                groups.iter().rposition(|(own, known, _)| *own == batch && *known == changes).unwrap_or_else(|| {
                    groups.push((batch, changes, vec![false; window.batches[batch][0].len()]));
                    groups.len() - 1
                });
            groups[own].2[row] = true;
        }
        for (batch, changes, mask) in groups {
            window.batches[batch] = apply(
                &changes,
                (self.columns, self.schemas),
                std::mem::take(&mut window.batches[batch]),
                Some(&mask.into()),
            )?;
        }
        Ok(former)
    }

    /// Gives the cut's events the present schema, and takes out those with a former Kafka key that cannot be applied.
    pub fn drop_unidentified(&mut self, window: &mut Window) -> Result<()> {
        let mut kept = vec![true; window.events.len()];
        for (at, is_identifiable) in self.translate(window, 0)? {
            let (event, own) = (&window.events[at], window.events[at].source_order());
            let memory = self.memory.get(&sources::name_of(self.memory, event));
            let newest = memory.and_then(|memory| memory.partitions.get(&event.at.partition)).map(|mark| mark.newest);
            // The later events that would outrank a replay have the former key too, and may not be found by the new one.
            let ties_count = own.position.is_some() || !is_identifiable;
            let is_replay = (event.op != Op::Read || !is_identifiable)
                && newest.is_some_and(|newest| own.is_older_than(&newest) || (own == newest && ties_count));
            if !is_replay && !is_identifiable {
                let what = "a change came with a Kafka key that the table no longer has";
                self.doubt_event(Cause::KeyChanged, what, event, own);
            }
            kept[at] = is_identifiable && !is_replay;
        }
        window.keep(&kept);
        Ok(())
    }

    /// Changes the stored rows of one source table as the source has changed its own.
    pub async fn migrate(&mut self, name: &Arc<str>, changes: &[ColumnChange]) -> Result<()> {
        if !self.has_rows() || changes.is_empty() {
            return Ok(());
        }
        let rows = self.rows_of(name).await?;
        if self.profile.keeps_versions {
            // A version keeps a dropped column's value, and only a current one can have a new column's default.
            let (mut renames, mut fills) = (changes.to_vec(), changes.to_vec());
            renames.retain(|change| matches!(change, ColumnChange::Renamed { .. }));
            fills.retain(|change| matches!(change, ColumnChange::Filled { .. }));
            self.change_rows(rows, &renames).await?;
            let current = self.current_rows_of(name).await?;
            self.change_rows(current, &fills).await?;
        } else {
            self.change_rows(rows, changes).await?;
        }
        self.doubt_unknown_values(name, changes).await
    }

    async fn change_rows(&mut self, rows: Touched, changes: &[ColumnChange]) -> Result<()> {
        let (columns, mut changed) = ((self.columns, self.schemas), Touched::new());
        for change in changes {
            let more = match change {
                ColumnChange::Dropped(name) | ColumnChange::Renamed { from: name, .. } => {
                    self.rows_where(&rows, name, |array, row| array.is_valid(row)).await?
                }
                ColumnChange::Filled { name, .. } => self.rows_where(&rows, name, |_, _| true).await?,
                ColumnChange::Replaced { .. }
                | ColumnChange::Retyped { .. }
                | ColumnChange::Rounded { .. }
                | ColumnChange::Unknown { .. } => continue,
            };
            add_to(&mut changed, &more);
        }
        self.rewrite(changed, &|arrays| apply(changes, columns, arrays, None)).await
    }

    async fn doubt_unknown_values(&mut self, name: &Arc<str>, changes: &[ColumnChange]) -> Result<()> {
        let is_dropped = |column: &str| changes.contains(&ColumnChange::Dropped(column.to_owned()));
        self.staged.doubts.remove(|doubt| doubt.source == *name && doubt.column.as_deref().is_some_and(is_dropped));
        for change in changes {
            let (column, digits) = match change {
                ColumnChange::Unknown { name, .. } => (name, None),
                ColumnChange::Rounded { name, digits } => (name, Some(*digits)),
                ColumnChange::Renamed { from, to } if !self.columns.iter().any(|column| column.name == *from) => {
                    (to, None)
                }
                _ => continue,
            };
            let rows = self.current_rows_of(name).await?;
            let is_unknown = |array: &dyn Array, row| digits.is_none_or(|digits| may_be_rounded(array, row, digits));
            let unknown = self.rows_where(&rows, column, is_unknown).await?;
            self.doubt_rows(Doubt::new(Cause::UnknownValues, name, change.to_string()).in_column(column), &unknown);
        }
        Ok(())
    }

    /// Doubts the rows that have no value in some column of a new key, since no event can name them.
    pub async fn check_new_key(&mut self, name: &Arc<str>, old: &[String], key: &[String]) -> Result<()> {
        if !self.has_rows() {
            return Ok(());
        }
        let rows = self.all_rows().await?;
        let (rows, mut unnamed) = (self.without_past_versions(rows).await?, Touched::new());
        for column in key.iter().filter(|column| !old.contains(column)) {
            add_to(&mut unnamed, &self.rows_where(&rows, column, |array, row| array.is_null(row)).await?);
        }
        // Without its key the row is lost already, so its other values add no doubt.
        self.staged
            .doubts
            .remove(|doubt| !unnamed.is_empty() && doubt.column.as_ref().is_some_and(|column| key.contains(column)));
        let what = format!("the key changed from {old:?} to {key:?}, and no event gave older rows their new key");
        self.doubt_rows(Doubt::new(Cause::KeyChanged, name, what), &unnamed);
        Ok(())
    }

    /// Fills `_source_table` in the rows from when the topic had only one.
    pub async fn name_first_source(&mut self, topic: &Arc<str>) -> Result<()> {
        let first = self.memory.get(topic).and_then(|memory| memory.source.as_deref());
        let Some(source) = first.filter(|_| self.has_rows() && !sources::has_several(self.memory, topic)) else {
            return Ok(());
        };
        let change = [ColumnChange::Filled { name: SOURCE_TABLE_COLUMN.to_owned(), value: source_table(source) }];
        let (rows, columns) = (self.rows_of(topic).await?, (self.columns, self.schemas));
        let unnamed = self.rows_where(&rows, SOURCE_TABLE_COLUMN, |array, row| array.is_null(row)).await?;
        if self.memory.get(topic).is_some_and(|memory| memory.has_older_rows) {
            let what = "the topic has a second source table, and rows were stored before any event named the first";
            self.doubt_rows(Doubt::new(Cause::UnknownSource, topic, what), &unnamed);
        }
        self.rewrite(unnamed, &|arrays| apply(&change, columns, arrays, None)).await
    }
}
