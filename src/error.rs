//! The one error type. Its kind says what the caller does: exit, retry, reload or stop the table.
//!
//! It touches nothing. The place that meets a failure chooses its kind, and adding context never changes it.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A flag or setting is wrong: exit with status 2.
    BadSetting,
    /// A service is away or overloaded: retry until it is back.
    Outage,
    /// A service refused the credentials: they may be renewed, but waiting alone rarely helps.
    Denied,
    /// What was read no longer matches the table: reload and retry. A bounded run gives up if it keeps happening.
    Stale,
    /// Only an operator can help: stop the table.
    Stop,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    message: String,
    /// The topic and partition that it is about, for the fields of a log line.
    pub partition: Option<Box<(String, i32)>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), partition: None }
    }

    pub fn bad_setting(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::BadSetting, message)
    }

    pub fn outage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Outage, message)
    }

    pub fn stale(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Stale, message)
    }

    pub fn stop(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Stop, message)
    }

    pub fn endless_conflicts() -> Self {
        Self::outage("its commits keep meeting conflicts; see what else writes to the table or to its changelog")
    }

    /// Puts the place where it happened in front of the message.
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Adds a service's own words, if it gave any.
    pub fn because(self, cause: Option<Self>) -> Self {
        Self { message: cause.map_or(self.message.clone(), |cause| format!("{} ({cause})", self.message)), ..self }
    }

    pub fn about(self, topic: &str, partition: i32) -> Self {
        Self { partition: Some(Box::new((topic.to_owned(), partition))), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An error with its causes, since HTTP clients keep the useful part at the end of the chain.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// The start of a value from outside, short enough for a message.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

impl From<iceberg::Error> for Error {
    fn from(error: iceberg::Error) -> Self {
        Self::stop(error)
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::stop(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::stop(error)
    }
}

impl From<delta_kernel::Error> for Error {
    fn from(error: delta_kernel::Error) -> Self {
        match error {
            delta_kernel::Error::Backtraced { source, .. } => (*source).into(),
            missing @ delta_kernel::Error::FileNotFound(_) => Self::stale(missing),
            delta_kernel::Error::ObjectStore(error @ object_store::Error::Generic { .. }) => {
                Self::outage(with_causes(&error))
            }
            other => Self::stop(other),
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::stop(format!("internal error: {error}"))
    }
}

impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        // Storage errors travel through the Parquet reader, and keep their kind.
        if let parquet::errors::ParquetError::External(inner) = &error
            && let Some(ours) = inner.downcast_ref::<Self>()
        {
            return ours.clone();
        }
        Self::stop(error)
    }
}
