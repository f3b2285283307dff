//! Reads the values of the `order_by` column, by which the fold lets an older version lose.

use arrow::array::ArrayRef;
use arrow::row::{RowConverter, SortField};
use hashbrown::HashMap;

use super::assemble::Stored;
use super::fold::Ranks;
use super::round::{Draft, Round};
use crate::change::{Key, render};
use crate::changelog::Window;
use crate::error::Result;

impl Round<'_> {
    pub async fn ranks(&mut self, window: &Window, keys: &[Key], draft: &Draft) -> Result<Option<Ranks>> {
        let Some(place) = self.columns.iter().position(|column| Some(&column.name) == self.settings.order_by.as_ref())
        else {
            return Ok(None);
        };
        let column = self.columns[place].clone();
        let converter = RowConverter::new(vec![SortField::new(column.kind.arrow_type())])?;
        let encode = |array: &ArrayRef| {
            Ok(converter
                .convert_columns(std::slice::from_ref(array))?
                .iter()
                .map(|row| Some(row.as_ref().to_vec()))
                .collect::<Vec<_>>())
        };
        let mut events = window.per_event(0, |arrays| encode(&arrays[place]))?;
        for ((rank, event), (batch, row)) in events
            .iter_mut()
            .zip(&window.events)
            .zip(&window.places)
            .filter(|((_, event), _)| !event.op.writes_row() || event.unavailable.is_some())
        {
            // Debezium fills a delete's NOT NULL columns with zeros, which must not count as an `order_by` value.
            let value = render::text(&window.batches[*batch][place], &column.kind, *row);
            let is_invented =
                |text: &str| text.trim_start_matches("1970-01-01").chars().all(|character| "0.:T+".contains(character));
            if event.unavailable().contains(&column.name)
                || (!event.op.writes_row() && value.is_none_or(|text| is_invented(&text)))
            {
                *rank = None;
            }
        }
        let mut stored = HashMap::new();
        if draft.cleared {
            return Ok(Some(Ranks { events, stored }));
        }
        let (table, identity) = (self.table, self.identity);
        let index = self.index_for(window).await?;
        let found = index.find(keys)?;
        // A row that a truncate removes outranks nothing.
        let keys: Vec<Key> =
            found.into_iter().filter(|(_, row)| !draft.removes(*row)).map(|(at, _)| keys[at]).collect();
        if !keys.is_empty() {
            let (batches, places) = Stored::Indexed(index).read(table, identity, &keys, &[column]).await?;
            let ranks: Vec<Vec<Option<Vec<u8>>>> =
                batches.iter().map(|arrays| encode(&arrays[0])).collect::<Result<_>>()?;
            stored.extend(places.into_iter().filter_map(|(key, (batch, row))| Some((key, ranks[batch][row].clone()?))));
        }
        Ok(Some(Ranks { events, stored }))
    }
}
