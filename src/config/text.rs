//! Text files, and the `${PROVIDER:ARGUMENT}` references in settings.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::Result;

/// The text of a file in UTF-8, or in the encoding that its byte order mark names.
pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(format!("{} is in another encoding, or is not text; save it as UTF-8", path.display())),
    }
}

/// Java's properties.
pub fn parse_properties(text: &str) -> Result<Properties, String> {
    let mut properties = Properties::new();
    java_properties::PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8)
        .read_into(|key, value| _ = properties.insert(key, value))
        // The parser's own message may quote a part of a password.
        .map_err(|error| format!("line {} is not a valid property", error.line_number().unwrap_or(0)))?;
    Ok(properties)
}

/// Replaces each reference by `value_of(provider, argument)`. One for which that gives none stays as it is.
pub fn expand(
    text: &str,
    mut value_of: impl FnMut(&str, &str) -> Result<Option<String>, String>,
) -> Result<String, String> {
    static REFERENCE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\{([^${}:]*):([^}]*)\}").expect("the pattern is valid"));
    let (mut expanded, mut end) = (String::new(), 0);
    for reference in REFERENCE.captures_iter(text) {
        if let Some(value) = value_of(&reference[1], &reference[2])? {
            let span = reference.get_match().range();
            expanded.extend([&text[end..span.start], &value]);
            end = span.end;
        }
    }
    Ok(expanded + &text[end..])
}

/// The value of a reference to one of Frazil's own providers; none for any other.
pub fn look_up(provider: &str, argument: &str) -> Result<Option<String>, String> {
    let value = match provider {
        "env" => std::env::var(argument).map_err(|_| format!("the environment variable {argument} is not set"))?,
        "file" => read_text(Path::new(argument))?.trim_end_matches(['\r', '\n']).to_owned(),
        "properties" => {
            let (path, key) = argument.split_once(':').ok_or("write it as ${properties:PATH:KEY}")?;
            let parsed = parse_properties(&read_text(Path::new(path))?);
            let mut properties = parsed.map_err(|problem| format!("{path}: {problem}"))?;
            properties.remove(key).ok_or_else(|| format!("{path} has no key {key}"))?
        }
        _ => return Ok(None),
    };
    Ok(Some(value))
}

pub fn has_reference(text: &str) -> bool {
    ["${env:", "${file:", "${properties:"].iter().any(|opening| text.contains(opening))
}

pub type Properties = BTreeMap<String, String>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_expanded_again() {
        let value_of = |provider: &str, name: &str| Ok((provider == "env").then(|| format!("${{env:{name}2}}")));
        assert_eq!(expand("${a} ${env:X} ${vault:Y} ${", value_of).unwrap(), "${a} ${env:X2} ${vault:Y} ${");
    }
}
