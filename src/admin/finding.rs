//! The results of `check` and `verify`, which are reported one by one since each can take long.

use crate::error::Result;

pub struct Finding<'a> {
    pub is_ok: bool,
    pub subject: &'a str,
    /// The first of the things that are wrong,
    pub problems: &'a [String],
    /// and how many more there are.
    pub omitted: usize,
}

pub struct Findings {
    report: fn(&Finding<'_>) -> Result<()>,
    pub failures: usize,
}

impl Findings {
    pub fn new(report: fn(&Finding<'_>) -> Result<()>) -> Self {
        Self { report, failures: 0 }
    }

    /// `problems` are the first of `count` things that contradict the claim.
    pub fn claim(&mut self, claim: &str, problems: &[String], count: usize) -> Result<()> {
        if count > 0 {
            self.failures += 1;
        }
        (self.report)(&Finding { is_ok: count == 0, subject: claim, problems, omitted: count - problems.len() })
    }

    /// Reports how something that was tried went, and returns its value if it has one.
    pub fn tried<T>(&mut self, subject: &str, result: Result<(T, String)>) -> Result<Option<T>> {
        let (value, text) = result.map_or_else(|error| (None, error.to_string()), |(value, text)| (Some(value), text));
        if value.is_none() {
            self.failures += 1;
        }
        let subject = &format!("{subject}: {text}");
        (self.report)(&Finding { is_ok: value.is_some(), subject, problems: &[], omitted: 0 }).map(|()| value)
    }
}
