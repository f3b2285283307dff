//! Tells from a record's outline that its route leads to another table.

use super::message::Schema;
use super::options::Options;
use super::outline::Outline;
use super::scalar::Scalar;
use super::shape::Shape;
use crate::change::{ColumnType, RecordFormat};
use crate::config::Mode;

impl Options {
    /// Such a record is not decoded, so that the fields of other tables' records do not become this one's columns.
    pub(super) fn routes_elsewhere(&self, outline: &Outline<'_>, schema: Option<&Schema>, mode: Mode) -> bool {
        let Some(route) = self.early_route() else { return false };
        let row = match mode {
            Mode::Append => outline.after.filter(|_| outline.op.writes_row()),
            _ if self.settings.routes_like_connect(outline.record_format == RecordFormat::Plain) => {
                outline.after.or(outline.before)
            }
            Mode::Upsert => None,
        };
        let Some(row) = row else { return false };
        let is_text = schema.is_none_or(|Schema { shape, .. }| {
            let row = if outline.record_format == RecordFormat::Envelope { shape.field("after") } else { Some(shape) };
            let field =
                |row| Shape::field(row, &route.field).or_else(|| route.field.split('.').try_fold(row, Shape::field));
            row.and_then(field) == Some(&Shape::plain(ColumnType::String))
        });
        let is_others = |value: &str| !route.takes(value) && value != self.settings.types.placeholder;
        is_text && matches!(row.member_at(&route.field), Some(Scalar::Text(value)) if is_others(&value))
    }
}
