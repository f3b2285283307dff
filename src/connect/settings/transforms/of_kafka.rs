//! The transforms that come with Kafka Connect.

use toml::Value;

use super::chain::Need;
use super::transform::{Options, Transform};
use crate::config::{CastType, Rewrite, TimeConversion, TimeFormat, TimeType, choose};

impl Transform<'_, '_> {
    pub fn filter(&mut self) -> Options {
        if self.condition.is_none() {
            self.refuse("type", "it would drop every record that has a value; give it another predicate");
        }
        self.step("skip", []);
        &[]
    }

    pub fn regex_router(&mut self) -> Options {
        let (regex, replacement) = (self.required("regex"), self.required("replacement"));
        let (key, rewrite) = (self.key("regex"), format!("{regex} => {replacement}"));
        if !regex.is_empty() {
            self.keys.check(&key, Rewrite::parse(&rewrite));
        }
        let type_key = self.key("type");
        self.chain.rename_topic(type_key, self.condition.is_none().then(|| rewrite.clone()));
        self.plan("rename_topic", [("rewrite", rewrite.into())], Need::Nothing);
        &["regex", "replacement"]
    }

    pub fn insert_field(&mut self) -> Options {
        const OPTIONS: Options =
            &["topic.field", "partition.field", "offset.field", "timestamp.field", "static.field", "static.value"];
        let text = self.text("static.value").map(|value| format!("text:{value}"));
        let facts = [Some("topic"), Some("partition"), Some("offset"), Some("timestamp"), text.as_deref()];
        for (option, fact) in OPTIONS.iter().zip(facts) {
            match (self.text(option), fact) {
                // The marks say whether the field is required.
                (Some(name), Some(fact)) => self.add(option, &[name.trim_end_matches(['!', '?'])], fact),
                (Some(_), None) => self.refuse(option, "it needs static.value"),
                (None, _) => {}
            }
        }
        OPTIONS
    }

    pub fn value_to_key(&mut self) -> Options {
        let fields = self.required_list("fields");
        self.plan("key_from", [("fields", fields.into())], Need::KeyFromRow);
        &["fields"]
    }

    pub fn cast(&mut self) -> Options {
        let (key, spec) = (self.key("spec"), self.required_list("spec"));
        let mut fields: Vec<String> = Vec::new();
        for pair in &spec {
            fields.extend(self.keys.check(&key, CastType::parse_pair(pair)).map(|(field, _)| field));
        }
        if fields.iter().any(String::is_empty) {
            self.check_single_value("spec");
        }
        self.forget(&fields);
        self.change("cast", [("fields", spec.into())]);
        &["spec"]
    }

    pub fn timestamp_converter(&mut self) -> Options {
        let (type_key, format_key, unit_key) =
            (self.key("target.type"), self.key("format"), self.key("unix.precision"));
        let to = self.required("target.type");
        let kind = self.keys.check(&type_key, choose(&to, &TimeConversion::TYPES));
        let mut settings = vec![("to", Value::from(to.to_lowercase()))];
        match self.text("field") {
            Some(field) => {
                self.forget(std::slice::from_ref(&field));
                settings.push(("field", field.into()));
            }
            None => self.check_single_value("field"),
        }
        match self.text("format") {
            Some(format) => {
                self.keys.check(&format_key, TimeFormat::parse(&format));
                settings.push(("format", format.into()));
            }
            None if kind == Some(TimeType::String) => self.refuse("format", "a time cannot become text without it"),
            None => {}
        }
        let unit = self.keys.choice(&unit_key, &TimeConversion::UNITS.map(|(name, _)| (name, name)));
        settings.extend(unit.map(|unit| ("unit", Value::from(unit))));
        self.change("timestamp", settings);
        &["field", "target.type", "format", "unix.precision"]
    }

    fn check_single_value(&mut self, option: &str) {
        if !self.is_on_key && !self.chain.is_single_value {
            self.refuse(option, "it must name a field, since a row cannot be converted as a whole");
        }
    }

    pub fn mask_field(&mut self) -> Options {
        let fields = self.required_list("fields");
        self.forget(&fields);
        let mut settings = vec![("fields", Value::from(fields))];
        settings.extend(self.text("replacement").map(|text| ("replacement", Value::from(text))));
        // Also for a key that no row holds, since a dead letter would.
        self.step("mask", settings);
        self.chain.has_changed_rows |= !self.is_on_key;
        &["fields", "replacement"]
    }

    pub fn replace_field(&mut self) -> Options {
        // Kafka 3 still has the older names.
        let include = self.list("include").or(self.list("whitelist")).unwrap_or_default();
        let exclude = self.list("exclude").or(self.list("blacklist")).unwrap_or_default();
        let renames = self.list("renames").unwrap_or_default();
        if renames.iter().any(|pair| pair.split(':').count() != 2 || pair.ends_with(':')) {
            self.refuse("renames", "expected a list of OLD:NEW");
        }
        self.follow(|path| {
            let (name, rest) = path.split_first()?;
            let renamed = renames.iter().rev().find_map(|pair| pair.strip_prefix(name.as_str())?.strip_prefix(':'));
            let is_kept = !exclude.contains(name) && (include.is_empty() || include.contains(name));
            is_kept.then(|| [&[renamed.unwrap_or(name).to_owned()][..], rest].concat())
        });
        let hides = !include.is_empty() || !exclude.is_empty();
        let lists = [("include", include), ("exclude", exclude), ("rename", renames)];
        let given = lists.into_iter().filter(|(_, names)| !names.is_empty());
        let settings = given.map(|(setting, names)| (setting, Value::from(names)));
        if hides && self.is_on_key {
            self.step("select", settings);
        } else {
            self.change("select", settings);
        }
        &["include", "exclude", "renames"]
    }

    pub fn flatten(&mut self) -> Options {
        // An empty delimiter is not the default one.
        let is_given = self.keys.has(&self.key("delimiter"));
        let delimiter = if is_given { self.text("delimiter").unwrap_or_default() } else { ".".to_owned() };
        self.follow(|path| Some(vec![path.join(delimiter.as_str())]));
        self.chain.has_dotted_columns |= !self.is_on_key && delimiter.contains('.');
        self.change("flatten", [("delimiter", delimiter.into())]);
        &["delimiter"]
    }

    pub fn extract_field(&mut self) -> Options {
        let (field, version_key) = (self.required("field"), self.key("field.syntax.version"));
        let is_path = self.keys.choice(&version_key, &[("V1", false), ("V2", true)]).unwrap_or(false);
        let mut is_quoted = false;
        let is_separator = |character: char| {
            is_quoted ^= character == '`';
            character == '.' && !is_quoted
        };
        let names: Vec<String> = if is_path {
            field.split(is_separator).map(|name| name.trim_matches('`').to_owned()).collect()
        } else {
            vec![field]
        };
        self.follow(|path| path.strip_prefix(names.as_slice()).map(<[String]>::to_vec));
        self.change("extract", [("path", names.into())]);
        self.chain.is_single_value |= !self.is_on_key;
        &["field", "field.syntax.version"]
    }

    pub fn hoist_field(&mut self) -> Options {
        let field = self.required("field");
        self.follow(|path| Some([std::slice::from_ref(&field), path].concat()));
        self.change("hoist", [("field", field.into())]);
        self.chain.is_single_value &= self.is_on_key;
        &["field"]
    }
}
