//! What a materializer keeps between preparing an edit and learning that it has landed.

use super::deletes::Touched;
use super::index::KeyIndex;
use crate::change::{Cause, Key};
use crate::table::state::State;

#[derive(Default)]
pub struct FollowUp {
    /// With its fold memory filled in.
    pub state: State,
    pub applied: i64,
    pub losses: Vec<(Cause, u64)>,
    pub replayed: u64,
    /// An index that knows of staged changes counts only if they land.
    pub staged_index: Option<KeyIndex>,
    /// What the index does not know of yet.
    pub deleted: Touched,
    pub written: Vec<(String, Vec<Key>)>,
    pub gone: Vec<Key>,
}
