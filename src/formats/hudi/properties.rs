//! What `hoodie.properties` says about reading a table. Pure.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};

const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// The payload classes that keep one of two records whole, and whether they go by the ordering fields.
const PAYLOADS: [(&str, bool); 3] =
    [("OverwriteWithLatestAvroPayload", false), ("DefaultHoodieRecordPayload", true), ("EventTimeAvroPayload", true)];

pub struct Properties(HashMap<String, String>);

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::stop(format!("Frazil cannot read {what}"))
}

impl Properties {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let own = Self(java_properties::read(bytes).map_err(|error| Error::stop(error).at("hoodie.properties"))?);
        if !(5..=9).contains(&own.version()) {
            return Err(unsupported(format!("its table version {}, only 5 to 9", own.version())));
        }
        for (name, usual) in [("table.base.file.format", "PARQUET"), ("table.format", "native")] {
            if let Some(value) = own.get(name).filter(|value| !value.eq_ignore_ascii_case(usual)) {
                return Err(unsupported(format!("hoodie.{name}={value}")));
            }
        }
        match own.get("bootstrap.base.path") {
            Some(_) => Err(unsupported("a bootstrapped table")),
            None => Ok(own),
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("hoodie.{name}")).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn is(&self, name: &str, value: &str) -> bool {
        self.get(name).is_some_and(|own| own.eq_ignore_ascii_case(value))
    }

    fn list(&self, name: &str) -> Vec<&str> {
        self.get(name).into_iter().flat_map(|own| own.split(',')).map(str::trim).collect()
    }

    pub fn version(&self) -> u32 {
        self.get("table.version").and_then(|own| own.parse().ok()).unwrap_or(0)
    }

    /// Within `.hoodie`, with a slash after it unless it is empty.
    pub fn timeline_directory(&self) -> String {
        if self.version() < 8 { String::new() } else { format!("{}/", self.get("timeline.path").unwrap_or("timeline")) }
    }

    pub fn has_instants_in_utc(&self) -> bool {
        self.is("table.timeline.timezone", "UTC")
    }

    pub fn has_meta_columns(&self) -> bool {
        !self.is("populate.meta.fields", "false")
    }

    /// Hudi's own readers then see only the files that a commit names.
    pub fn has_file_index(&self) -> bool {
        self.list("table.metadata.partitions").contains(&"files")
    }

    pub fn key_fields(&self) -> Vec<&str> {
        self.list("table.recordkey.fields")
    }

    /// In lower case.
    pub fn key_generator(&self) -> String {
        let class = self.get("table.keygenerator.class").and_then(|class| class.rsplit('.').next());
        self.get("table.keygenerator.type").or(class).unwrap_or_default().to_lowercase()
    }

    /// The partition fields whose values only the directories have.
    pub fn dropped_columns(&self) -> Vec<&str> {
        let fields = self.list("table.partition.fields").into_iter().filter_map(|field| field.split(':').next());
        fields.filter(|_| self.drops_partition_columns()).collect()
    }

    fn drops_partition_columns(&self) -> bool {
        self.is("datasource.write.drop.partition.columns", "true")
    }

    /// Empty where the directories are not named by the columns' own values, as with a formatted timestamp.
    pub fn partition_columns(&self) -> Vec<&str> {
        let generator = self.key_generator();
        let is_plain = (generator.starts_with("simple") || generator.starts_with("complex"))
            && !self.is("datasource.write.slash.separated.date.partitioning", "true");
        if is_plain { self.list("table.partition.fields") } else { Vec::new() }
    }

    /// None for a path that does not show them.
    pub fn partition_values(&self, path: &str) -> Option<Vec<Option<String>>> {
        let names = self.partition_columns();
        let steps: Vec<&str> = if names.len() == 1 { vec![path] } else { path.split_terminator('/').collect() };
        let value = |(name, step): (&&str, &&str)| {
            let text = match self.is("datasource.write.hive_style_partitioning", "true") {
                true => step.strip_prefix(name)?.strip_prefix('=')?,
                // Early writers did not record how they named the directories.
                false => Some(*step).filter(|own| !own.starts_with(&format!("{name}=")))?,
            };
            let text = match self.is("datasource.write.partitionpath.urlencode", "true") {
                true => percent_decode_str(text).decode_utf8().ok()?,
                false => Some(text)
                    .filter(|own| self.get("datasource.write.partitionpath.urlencode").is_some() || !own.contains('%'))?
                    .into(),
            };
            Some((text != NULL_PARTITION).then(|| text.into_owned()))
        };
        names.iter().zip(&steps).map(value).collect::<Option<_>>().filter(|_| names.len() == steps.len())
    }

    /// The fields whose greater value wins a merge. Without any, the later commit does.
    pub fn ordering_fields(&self) -> Result<Vec<&str>> {
        let refuse = |name: &str| unsupported(format!("log files with hoodie.{name}={}", self.get(name).unwrap_or("")));
        if self.get("table.partial.update.mode").is_some_and(|mode| !mode.eq_ignore_ascii_case("none")) {
            return Err(refuse("table.partial.update.mode"));
        }
        let payload = self.get("compaction.payload.class").and_then(|class| class.rsplit('.').next());
        let by_payload = payload.map(|own| PAYLOADS.iter().find(|(name, _)| *name == own).map(|(_, orders)| *orders));
        let is_by_event_time = match (self.get("record.merge.mode"), by_payload) {
            (_, Some(None)) => return Err(refuse("compaction.payload.class")),
            (Some("COMMIT_TIME_ORDERING"), _) => false,
            (Some("EVENT_TIME_ORDERING"), _) | (None, None) => true,
            (Some(_), _) => return Err(refuse("record.merge.mode")),
            (None, Some(Some(orders))) => orders || self.orders_only_logs(),
        };
        let names = ["table.ordering.fields", "table.precombine.field"].map(|name| self.list(name));
        Ok(names.into_iter().find(|own| is_by_event_time && !own.is_empty()).unwrap_or_default())
    }

    /// With this payload, Hudi before 1.0 orders log records among themselves, and lets any of them replace a base row.
    pub fn orders_only_logs(&self) -> bool {
        let is_overwriting = self.get("compaction.payload.class").is_some_and(|class| class.ends_with(PAYLOADS[0].0));
        self.version() < 8 && is_overwriting && self.get("record.merge.mode").is_none()
    }

    /// A column, and the value with which it marks a record as a delete.
    pub fn delete_marker(&self) -> Option<(&str, &str)> {
        let get = |name: &str| self.get(&format!("record.merge.property.hoodie.payload.delete.{name}"));
        get("field").zip(get("marker"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(lines: &str) -> Properties {
        Properties::parse(
            format!("table.version=9 {lines}")
                .split(' ')
                .map(|own| format!("hoodie.{own}\n"))
                .collect::<String>()
                .as_bytes(),
        )
        .unwrap()
    }

    #[test]
    fn the_merge_rule_comes_from_the_mode_or_the_payload() {
        let ordering =
            |lines: &str| with(&format!("table.precombine.field=ts {lines}")).ordering_fields().map(|own| own.len());
        assert_eq!(ordering("record.merge.mode=EVENT_TIME_ORDERING").unwrap(), 1);
        assert_eq!(ordering("record.merge.mode=COMMIT_TIME_ORDERING").unwrap(), 0);
        assert_eq!(ordering("compaction.payload.class=a.OverwriteWithLatestAvroPayload").unwrap(), 0);
        for refused in ["record.merge.mode=CUSTOM", "compaction.payload.class=a.Own", "table.partial.update.mode=FILL"]
        {
            assert!(ordering(refused).unwrap_err().to_string().contains(refused));
        }
    }

    #[test]
    fn a_path_gives_its_partitions_values() {
        let own = with(
            "table.keygenerator.type=COMPLEX table.partition.fields=a,b datasource.write.hive_style_partitioning=true \
             datasource.write.partitionpath.urlencode=true",
        );
        assert_eq!(own.partition_values("a=x%2Fy/b=__HIVE_DEFAULT_PARTITION__"), Some(vec![Some("x/y".into()), None]));
        assert_eq!(own.partition_values("a=x/y/b=1"), None);
        assert!(with("table.keygenerator.type=TIMESTAMP table.partition.fields=a").partition_columns().is_empty());
    }
}
