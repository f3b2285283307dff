//! Decides what became of a commit that the catalog did not confirm, from the reloaded table alone.
//!
//! No answer from the catalog proves that a commit did not land. A proxy that repeats a successful request gets a
//! conflict, and a delayed request can land after the table was reloaded.

use crate::catalog::metadata_file::version_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SnapshotLink {
    pub id: i64,
    pub parent: Option<i64>,
    pub sequence: i64,
}

/// What the reloaded table shows about one attempt.
pub struct Evidence<'a> {
    /// Whether it has the attempt's snapshot, on any branch or none.
    pub has_snapshot: bool,
    /// The branch's head and its retained ancestors, newest first; empty for a branch that does not exist yet.
    pub ancestry: &'a [SnapshotLink],
    /// Whether the branch is still where the attempt asserted it to be.
    pub is_unmoved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Landed,
    /// Another commit has taken its place, so it never can land. Only now may its files be deleted.
    Lost,
    /// It has not landed, and still may. Another attempt on the same parent is safe, since only one of them can land.
    Pending,
    /// The snapshots that would tell have expired, or the catalog returns only the head. Its files must stay, and must
    /// not be committed again.
    Unknown,
}

pub fn fate_of_snapshot(attempt: SnapshotLink, evidence: &Evidence<'_>) -> Fate {
    // Some engines clear a parent id once that snapshot has expired, so a missing parent alone does not mark a table's
    // first snapshot.
    let is_rival = |other: &SnapshotLink| {
        other.parent == attempt.parent && (other.parent.is_some() || other.sequence == attempt.sequence)
    };
    match evidence {
        Evidence { has_snapshot: true, .. } => Fate::Landed,
        Evidence { is_unmoved: true, .. } => Fate::Pending,
        Evidence { ancestry, .. } if ancestry.iter().any(is_rival) => Fate::Lost,
        _ => Fate::Unknown,
    }
}

/// `history` is the table's metadata log, and then its current file.
pub fn fate_of_metadata_file(file: &str, history: &[&str]) -> Fate {
    // Versions begin again at 0 after a file that is named another way, so only the latest run of them counts.
    let rises = |earlier: &&str, later: &&str| version_of(earlier).is_some_and(|own| Some(own) < version_of(later));
    let mut versions = history.chunk_by(rises).next_back().into_iter().flatten().filter_map(|own| version_of(own));
    if history.contains(&file) {
        Fate::Landed
    } else if versions.any(|own| Some(own) == version_of(file)) {
        Fate::Lost
    } else {
        Fate::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn link(id: i64, parent: Option<i64>, sequence: i64) -> SnapshotLink {
        SnapshotLink { id, parent, sequence }
    }

    #[test]
    fn only_another_child_of_its_parent_shows_that_a_commit_has_lost() {
        let (attempt, parent, rival) = (link(20, Some(10), 2), link(10, None, 1), link(21, Some(10), 2));
        for (about, has_snapshot, ancestry, expected) in [
            ("the conflict was an echo", true, &[link(30, Some(20), 3), attempt][..], Fate::Landed),
            ("it landed, and was rolled back", true, &[parent], Fate::Landed),
            ("nothing has happened yet", false, &[parent], Fate::Pending),
            ("another writer came first", false, &[link(31, Some(21), 3), rival], Fate::Lost),
            ("the catalog returns only the head", false, &[link(40, Some(30), 4)], Fate::Unknown),
            ("the table was rolled back past its parent", false, &[link(5, None, 0)], Fate::Unknown),
        ] {
            let evidence = Evidence { has_snapshot, ancestry, is_unmoved: ancestry[0] == parent };
            assert_eq!(fate_of_snapshot(attempt, &evidence), expected, "{about}");
        }
    }

    #[test]
    fn a_first_commit_loses_only_to_another_first_commit() {
        let fate = |oldest| {
            fate_of_snapshot(
                link(1, None, 1),
                &Evidence { has_snapshot: false, ancestry: &[oldest], is_unmoved: false },
            )
        };
        assert_eq!((fate(link(2, None, 1)), fate(link(9, None, 7))), (Fate::Lost, Fate::Unknown));
    }

    #[test]
    fn a_metadata_file_loses_to_another_of_its_version() {
        let history = ["m/00004-a.metadata.json", "m/00005-a.metadata.json"];
        let fates = ["00004-a", "00005-b", "00006-a"]
            .map(|name| fate_of_metadata_file(&format!("m/{name}.metadata.json"), &history));
        assert_eq!(fates, [Fate::Landed, Fate::Lost, Fate::Unknown]);
    }

    #[test]
    fn a_version_from_before_another_engine_restarted_the_numbers_proves_nothing() {
        let history =
            ["m/00000-a.metadata.json", "m/00001-a.metadata.json", "m/v9.metadata.json", "m/00000-b.metadata.json"];
        let fates =
            ["00000-b", "00001-b"].map(|name| fate_of_metadata_file(&format!("m/{name}.metadata.json"), &history));
        assert_eq!(fates, [Fate::Landed, Fate::Unknown]);
    }
}
