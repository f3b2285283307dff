//! Whether this catalog is the one that a table's files belong to.
//!
//! A copy of a catalog, or a restored backup, points at the same files as the original, and each would delete files
//! that the other needs. Nothing in a table's metadata tells them apart, since the metadata is copied too. So an owner
//! file in the table's storage, which both share, names the owning catalog and the newest metadata file that it has
//! pointed to.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Table, profile};
use crate::catalog::metadata_file::{self, version_of};
use crate::catalog::sqlite_identity;
use crate::error::{Error, ErrorKind, Result};
use crate::storage::canonical_uri;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Owner {
    catalog: String,
    metadata_location: String,
}

/// Whether `committed` is a metadata file that `history`, with the current file last, cannot have led to.
fn is_foreign(committed: &str, history: &[&str]) -> bool {
    // Nessie numbers every file 0.
    let Some(version) = version_of(committed).filter(|version| *version > 0) else { return false };
    match history.iter().find(|own| version_of(own) == Some(version)) {
        Some(own) => canonical_uri(own) != canonical_uri(committed),
        None => history.last().and_then(|current| version_of(current)).is_some_and(|current| version > current),
    }
}

impl Table {
    pub fn owner_uri(&self) -> String {
        format!("{}/frazil-{}.owner", self.metadata_directory(), self.metadata().uuid())
    }

    /// The metadata files that the table's log still names, and then the current one.
    pub fn metadata_history(&self) -> Vec<&str> {
        let logged = self.metadata().metadata_log().iter().map(|log| log.metadata_file.as_str());
        logged.chain([self.loaded.location.as_str()]).collect()
    }

    /// Every file in the table's own directories that its metadata names, and the owner file.
    pub async fn named_files(&self) -> Result<Vec<String>> {
        let mut files: Vec<String> = self.metadata_history().into_iter().map(String::from).collect();
        for snapshot in self.metadata().snapshots() {
            let contents = self.contents_of(Some(snapshot)).await?;
            files.extend(contents.manifests.iter().map(|(manifest, _)| manifest.manifest_path.clone()));
            files.extend(contents.files().map(|entry| entry.path().to_owned()));
            files.push(snapshot.manifest_list().to_owned());
        }
        Ok(files.into_iter().chain([self.owner_uri()]).filter(|uri| self.encloses(uri)).collect())
    }

    /// Makes this catalog the owner, whichever was before.
    pub async fn claim_files(&self) -> Result<()> {
        let owner = Owner { catalog: self.catalog.identity(), metadata_location: self.loaded.location.clone() };
        self.store().replace(&self.owner_uri(), serde_json::to_vec(&owner)?.into()).await
    }

    /// Records how far the owning catalog has got, if that is this one.
    pub async fn update_owner(&mut self) -> Result<()> {
        if self.check_owner().await?.as_ref() == Some(&self.loaded.location) {
            return Ok(());
        }
        match self.claim_files().await {
            // Some managed stores take only Iceberg's own files. Their catalogs cannot be copied either.
            Err(error) if error.kind != ErrorKind::Outage => {
                tracing::debug!(table = %self.name, "table {}: no owner file: {error}", self.name);
                Ok(())
            }
            written => written,
        }
    }

    /// Fails if the files belong to another catalog, or to a later state of this one. Returns the recorded metadata
    /// file.
    pub async fn check_owner(&mut self) -> Result<Option<String>> {
        if self.property(profile::DROPPING) == Some(true) {
            return Err(Error::stop(format!("it is partly dropped; finish that with `frazil drop {}`", self.name)));
        }
        let recorded = match self.store().read(&self.owner_uri()).await {
            Ok(json) => Some(serde_json::from_slice::<Owner>(&json).map_err(|error| {
                Error::stop(format!("{} is damaged ({error}); run `frazil claim {}`", self.owner_uri(), self.name))
            })?),
            Err(error) if error.kind == ErrorKind::Outage => return Err(error),
            // Without the right to list, S3 refuses to say that a file is missing.
            Err(_) => None,
        };
        let (catalog, committed) = match &recorded {
            Some(owner) => (Some(owner.catalog.clone()), Some(owner.metadata_location.clone())),
            None => (self.catalog_beside_files(), self.newest_committed_file().await),
        };
        let claim = format!("`frazil claim {}`", self.name);
        if let Some(owner) = catalog.filter(|owner| *owner != self.catalog.identity()) {
            return Err(Error::stop(format!(
                "it lies at {} and belongs to {owner:?}, of which {:?} seems to be a copy; writing through both \
                 would destroy it. If the other is no longer used, run {claim}; if they are one catalog under two \
                 addresses, set catalog.known_as = {owner:?}",
                self.metadata().location(),
                self.catalog.identity()
            )));
        }
        // Nessie's branches diverge by design, and it sets `gc.enabled` to false, so no files are deleted there.
        let Some(committed) = committed.filter(|_| self.property("gc.enabled") != Some(false)) else { return Ok(None) };
        if is_foreign(&committed, &self.metadata_history()) {
            // Another worker may just have committed it.
            self.refresh().await?;
        }
        if is_foreign(&committed, &self.metadata_history()) {
            return Err(Error::stop(format!(
                "its catalog seems to be a restored backup or a copy: it does not know of the commit {committed}. Point \
                 it at the table's newest metadata file; or, if no catalog uses the later commits, give them up with {claim}"
            )));
        }
        Ok(recorded.map(|owner| owner.metadata_location))
    }

    /// A local warehouse has its catalog at the top.
    fn catalog_beside_files(&self) -> Option<String> {
        let location = self.metadata().location().strip_prefix("file://")?;
        let catalog = Path::new(location).parent()?.parent()?.join("catalog.db");
        sqlite_identity(&catalog).filter(|_| self.property(profile::CREATED) == Some(true))
    }

    /// A metadata file can be left by a commit that failed. One that another names as its parent was committed.
    async fn newest_committed_file(&self) -> Option<String> {
        let current = version_of(&self.loaded.location)?;
        let listed = self.store().list(&self.metadata_directory()).await.ok()?.into_iter().map(|file| file.uri);
        let mut later: Vec<String> =
            listed.filter(|uri| uri.ends_with(".metadata.json") && version_of(uri) > Some(current + 1)).collect();
        later.sort_by_key(|uri| version_of(uri));
        while let Some(uri) = later.pop() {
            let Ok(other) = metadata_file::read(self.store(), uri, None).await else { continue };
            if other.metadata.uuid() == self.metadata().uuid() {
                return other.metadata.metadata_log().last().map(|parent| parent.metadata_file.clone());
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_is_foreign_if_the_history_has_not_reached_it_or_has_another_in_its_place() {
        let history = ["s3://b/m/00004-a.metadata.json", "s3://b/m/00005-a.metadata.json"];
        for (committed, expected) in [
            ("s3a://b/m/00005-a.metadata.json", false),
            ("s3://b/m/00002-a.metadata.json", false),
            ("s3://b/m/v9.metadata.json", false),
            ("s3://b/m/00006-a.metadata.json", true),
            ("s3://b/m/00004-b.metadata.json", true),
        ] {
            assert_eq!(is_foreign(committed, &history), expected, "{committed}");
        }
    }
}
