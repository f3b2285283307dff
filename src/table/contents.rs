//! Reads the manifest list and the manifests of a table's snapshots.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::{Manifest, ManifestEntry, ManifestFile, ManifestList, SnapshotRef};

use super::Table;
use super::manifests::{Contents, inherit};
use crate::error::{Error, Result};

impl Table {
    pub async fn contents(&self) -> Result<Contents> {
        let contents = self.contents_of(self.head()).await?;
        if let Some(head) = self.head() {
            self.manifests.keep(head.manifest_list(), &contents);
        }
        Ok(contents)
    }

    pub async fn contents_of(&self, snapshot: Option<&SnapshotRef>) -> Result<Contents> {
        let Some(snapshot) = snapshot else { return Ok(Contents::default()) };
        let (cached_list, cached) = self.manifests.lock().clone();
        if cached_list == snapshot.manifest_list() {
            return Ok(cached);
        }
        self.contents_in(self.manifest_list(snapshot).await?).await
    }

    pub async fn contents_in(&self, manifests: Vec<ManifestFile>) -> Result<Contents> {
        let cached = self.manifests.lock().1.clone();
        let known: HashMap<_, _> = cached
            .manifests
            .into_iter()
            .map(|(manifest, entries)| ((manifest.manifest_path, manifest.first_row_id), entries))
            .collect();
        let known = &known;
        let load = |manifest: ManifestFile| async move {
            let entries = match known.get(&(manifest.manifest_path.clone(), manifest.first_row_id)) {
                Some(entries) => entries.clone(),
                None => inherit(&manifest, self.manifest_entries(&manifest.manifest_path).await?),
            };
            Ok::<_, Error>((manifest, entries))
        };
        let manifests = futures::stream::iter(manifests).map(load).buffered(8).try_collect().await?;
        Ok(Contents { manifests })
    }

    pub async fn manifest_list(&self, snapshot: &SnapshotRef) -> Result<Vec<ManifestFile>> {
        let bytes = self.store().read(snapshot.manifest_list()).await?;
        // The crate's reader of version 1 knows the counts only by the names that old Java releases gave them.
        let version = self.metadata().format_version().max(iceberg::spec::FormatVersion::V2);
        let list = ManifestList::parse_with_version(&bytes, version)
            .map_err(|error| Error::from(error).at(snapshot.manifest_list()))?;
        Ok(list.consume_entries().into_iter().collect())
    }

    pub async fn live_paths(&self, manifest: &ManifestFile) -> Result<Vec<String>> {
        let cached = self
            .manifests
            .lock()
            .1
            .manifests
            .iter()
            .find(|(known, _)| known.manifest_path == manifest.manifest_path)
            .map(|(_, entries)| entries.clone());
        let entries = match cached {
            Some(entries) => entries,
            None => inherit(manifest, self.manifest_entries(&manifest.manifest_path).await?),
        };
        Ok(entries.iter().map(|entry| entry.path().to_owned()).collect())
    }

    /// Every entry, those of deleted files too.
    pub async fn manifest_entries(&self, path: &str) -> Result<Vec<ManifestEntry>> {
        let bytes = self.store().read(path).await?;
        parse_entries(&bytes).map_err(|error| error.at(path))
    }
}

fn parse_entries(manifest: &Bytes) -> Result<Vec<ManifestEntry>> {
    // The simulation would spend half of its time parsing the same bytes again.
    #[cfg(test)]
    thread_local!(static PARSED: std::cell::RefCell<HashMap<Bytes, Vec<ManifestEntry>>> = Default::default());
    #[cfg(test)]
    if let Some(entries) = PARSED.with_borrow(|parsed| parsed.get(manifest).cloned()) {
        return Ok(entries);
    }
    let (entries, _) = Manifest::parse_avro(&super::avro_names::manifest_to_read(manifest))?.into_parts();
    let entries: Vec<ManifestEntry> = entries.into_iter().map(Arc::unwrap_or_clone).collect();
    #[cfg(test)]
    PARSED.with_borrow_mut(|parsed| parsed.insert(manifest.clone(), entries.clone()));
    Ok(entries)
}
