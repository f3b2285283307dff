//! The other table formats that a table is published in.

use std::fmt;

use super::section::choose;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PublishFormat {
    Delta,
    Hudi,
}

impl PublishFormat {
    pub const ALL: [Self; 2] = [Self::Delta, Self::Hudi];

    pub fn name(self) -> &'static str {
        match self {
            Self::Delta => "delta",
            Self::Hudi => "hudi",
        }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        choose(text, &Self::ALL.map(|format| (format.name(), format)))
    }

    /// Advice that names the delete formats which this format can represent.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Delta => "set deletes to \"position\", \"vector\" or \"rewrite\"",
            Self::Hudi => "set deletes = \"rewrite\"",
        }
    }
}

impl fmt::Display for PublishFormat {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Delta => "Delta Lake",
            Self::Hudi => "Hudi",
        })
    }
}
