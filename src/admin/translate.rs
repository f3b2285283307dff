//! Keeps a translated table current, with its mirrors, its published formats and its history's retention.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::publish::follow;
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::maintain::{Effort, Maintainer};
use crate::retry::Retries;
use crate::translate::{Translated, Translator};

struct Translation<'a> {
    config: &'a Config,
    translator: Translator,
    maintainer: Option<Maintainer>,
    /// The source's, when it was last translated.
    fingerprint: Option<u128>,
}

type OnTranslated<'a> = &'a dyn Fn(&Translated) -> Result<()>;

impl Translation<'_> {
    async fn update(&mut self, report: OnTranslated<'_>) -> Result<()> {
        let fingerprint = Some(self.translator.source.fingerprint().await?);
        if fingerprint == self.fingerprint {
            return Ok(());
        }
        let mut done = self.translator.catch_up().await?;
        follow(self.config, &mut done.table).await?;
        if done.new_snapshots > 0 || self.fingerprint.is_none() {
            report(&done)?;
        }
        let known = self.maintainer.take().filter(|own| own.table.metadata().uuid() == done.table.metadata().uuid());
        let maintainer = self.maintainer.insert(known.unwrap_or_else(|| Maintainer::new(done.table, Arc::default())));
        maintainer.run(Effort::Background, self.config.memory_limit / 8).await?;
        // Expiry is a commit too.
        follow(self.config, &mut maintainer.table).await?;
        self.fingerprint = fingerprint;
        Ok(())
    }
}

/// With `watch`, it looks for new versions at that interval until it is told to stop.
pub async fn translate_table(
    config: &Config,
    translator: Translator,
    watch: Option<(Duration, CancellationToken)>,
    report: OnTranslated<'_>,
) -> Result<()> {
    let mut translation = Translation { config, translator, maintainer: None, fingerprint: None };
    let mut retries = Retries::new(watch.is_none());
    let rounds = async {
        loop {
            match (translation.update(report).await, &watch) {
                (Ok(()), None) => return Ok(()),
                (Ok(()), Some((interval, _))) => {
                    retries.succeeded();
                    tokio::time::sleep(*interval).await;
                }
                (Err(error), None) if error.kind != ErrorKind::Stale => return Err(error),
                (Err(error), _) => {
                    retries.after(error.clone()).await?;
                    if retries.is_worth_reporting(&error) {
                        tracing::warn!("{error}; trying again");
                    }
                }
            }
        }
    };
    let shutdown = watch.as_ref().map(|(_, own)| own.clone()).unwrap_or_default();
    shutdown.run_until_cancelled(rounds).await.unwrap_or(Ok(()))
}
