//! Which of a table's states is meant.

#[derive(Clone, Debug, PartialEq)]
pub enum AsOf {
    Head,
    /// An Iceberg snapshot's id, tag or branch; a Delta version; or a Hudi instant.
    Version(String),
    Time(i64),
}
