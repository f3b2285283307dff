//! Carries errors through DataFusion and back. Pure.

use datafusion::error::DataFusionError;

use crate::error::{Error, excerpt};

/// A message can quote a whole plan, or list every column.
const MESSAGE_CHARS: usize = 1000;

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

pub fn of_query(error: DataFusionError) -> Error {
    let message = excerpt(&error.find_root().strip_backtrace(), MESSAGE_CHARS);
    match error.find_root() {
        DataFusionError::External(inner) => inner.downcast_ref::<Error>().cloned().unwrap_or(Error::stop(message)),
        DataFusionError::ResourcesExhausted(_) => {
            tracing::debug!("{message}");
            Error::stop("the query needs more memory than it may use, and cannot spill further; raise `memory.limit`")
        }
        DataFusionError::SQL(..)
        | DataFusionError::Plan(_)
        | DataFusionError::SchemaError(..)
        | DataFusionError::NotImplemented(_) => Error::bad_setting(message),
        _ => Error::stop(message),
    }
}
