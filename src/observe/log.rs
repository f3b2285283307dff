//! The log and the progress line. Secrets and control characters are taken out of every log line.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{LazyLock, Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// Tokens are renewed for as long as the process runs, so the oldest are forgotten.
const MAX_SECRETS: usize = 4096;
/// The first secrets are those from the settings, and are never forgotten.
const LASTING_SECRETS: usize = 256;

static SECRETS: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
/// Draws only on a terminal.
static PROGRESS: LazyLock<ProgressBar> = LazyLock::new(|| {
    ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{wide_msg}").unwrap_or_else(|_| ProgressStyle::default_spinner()))
});

pub fn keep_secret(secret: &str) {
    let mut secrets = SECRETS.lock().unwrap_or_else(PoisonError::into_inner);
    if !secret.is_empty() && !secrets.iter().any(|known| known == secret) {
        if secrets.len() == MAX_SECRETS {
            secrets.remove(LASTING_SECRETS);
        }
        secrets.push_back(secret.to_owned());
    }
}

/// Hides `secret` in `text`. A short one is hidden where it stands alone: inside other words, the gaps would spell it.
pub fn hide(text: String, secret: &str) -> String {
    const SHORT_BYTES: usize = 6;
    if secret.is_empty() || !text.contains(secret) {
        return text;
    }
    let in_word = |character: char| character.is_alphanumeric() || character == '_';
    let (mut hidden, mut end) = (String::new(), 0);
    for (at, _) in text.match_indices(secret) {
        let (before, after) = (&text[..at], &text[at + secret.len()..]);
        if secret.len() >= SHORT_BYTES || !(before.ends_with(in_word) || after.starts_with(in_word)) {
            hidden.extend([&text[end..at], "[hidden]"]);
            end = at + secret.len();
        }
    }
    hidden + &text[end..]
}

/// A message as one line, with secrets hidden and a terminal's control characters escaped.
pub fn safe_line(text: &str) -> String {
    let secrets = SECRETS.lock().unwrap_or_else(PoisonError::into_inner);
    let mut present: Vec<&String> = secrets.iter().filter(|secret| text.contains(*secret)).collect();
    // One secret can be a part of another.
    present.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    escape_controls(&present.into_iter().fold(text.to_owned(), |text, secret| hide(text, secret)))
}

/// For rows and names, which must not be altered because they happen to equal a password.
pub fn escape_controls(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        // The second group reorders or breaks the text around it.
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Shows a line that the next one replaces; none clears it.
pub fn progress_line(line: Option<String>) {
    match line {
        Some(line) => PROGRESS.set_message(line),
        None if !PROGRESS.message().is_empty() => {
            PROGRESS.set_message("");
            PROGRESS.finish_and_clear();
            PROGRESS.reset();
        }
        None => {}
    }
}

/// Value by value, since a secret looks different once it is escaped, and our escapes are not JSON's.
fn safe_json_line(event: &str) -> String {
    let mut fields: Map<String, Value> = serde_json::from_str(event).unwrap_or_default();
    for value in fields.values_mut() {
        if let Value::String(text) = value {
            *text = safe_line(text);
        }
    }
    Value::Object(fields).to_string()
}

struct SafeStderr(fn(&str) -> String);

impl Write for SafeStderr {
    /// The formatter hands over each event whole.
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        let line = (self.0)(String::from_utf8_lossy(event).trim_end());
        let print = || drop(writeln!(std::io::stderr(), "{line}"));
        if PROGRESS.message().is_empty() {
            print()
        } else {
            PROGRESS.suspend(print)
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn init_logging(level: LevelFilter, as_json: bool) {
    // Only Frazil's own events: a library's may quote a request with its credentials.
    let own = Targets::new().with_target("frazil", level);
    if as_json {
        let layer = tracing_subscriber::fmt::layer().json().flatten_event(true).with_target(false);
        let _ =
            tracing_subscriber::registry().with(layer.with_writer(|| SafeStderr(safe_json_line))).with(own).try_init();
    } else {
        // A message names its table and record itself, so only JSON lines repeat them as fields.
        let message = tracing_subscriber::fmt::format::debug_fn(|out, field, value| {
            if field.name() == "message" { write!(out, "{value:?}") } else { Ok(()) }
        });
        let layer = tracing_subscriber::fmt::layer()
            .fmt_fields(message)
            .with_target(false)
            // Other crates turn colours on, and their codes would be escaped like any control character.
            .with_ansi(false)
            .with_writer(|| SafeStderr(safe_line));
        let _ = tracing_subscriber::registry().with(layer).with(own).try_init();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_neither_secrets_nor_escapes() {
        keep_secret("correct-horse");
        assert_eq!(safe_line("a\u{1b}[2J\ncorrect-horse é"), "a\\u{1b}[2J\\n[hidden] é");
    }

    #[test]
    fn a_short_secret_is_hidden_where_it_stands_alone() {
        assert_eq!(hide("user:pw@host, pw; upward".into(), "pw"), "user:[hidden]@host, [hidden]; upward");
    }

    #[test]
    fn a_json_line_stays_json_and_hides_a_secret_that_is_escaped_in_it() {
        keep_secret("battery\"staple");
        let event = serde_json::json!({"message": "battery\"staple \u{9b}"}).to_string();
        let line: Value = serde_json::from_str(&safe_json_line(&event)).unwrap();
        assert_eq!(line["message"], "[hidden] \\u{9b}");
    }
}
