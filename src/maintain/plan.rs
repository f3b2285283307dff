//! Which data files to compact, and when to fold delete files. Pure.

/// Small files merge only into one this many times the largest of them: so a row is copied a logarithmic number of
/// times.
const GROWTH: u64 = 3;
const MIN_DEAD_ROWS: u64 = 64;
const SPARE_DELETE_FILES: usize = 8;

#[derive(Clone, Copy)]
pub struct Thresholds {
    /// Small files merge this many at a time at least, unless fewer reach the target.
    min_files: usize,
    /// A file is rewritten once one in this many rows is dead, which copies the others for each deleted one.
    dead_share: u64,
    /// Whether a large file is copied just to bring it to the target.
    tops_up: bool,
}

impl Thresholds {
    pub const USUAL: Self = Self { min_files: 5, dead_share: 10, tops_up: true };
    pub const BUSY: Self = Self { min_files: 48, dead_share: 2, tops_up: false };

    pub fn is_mostly_dead(self, rows: u64, dead: u64) -> bool {
        dead >= MIN_DEAD_ROWS.min(rows.max(1)) && dead * self.dead_share >= rows
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FileFacts {
    pub rows: u64,
    pub dead: u64,
    pub bytes: u64,
}

impl FileFacts {
    pub fn live_rows(&self) -> u64 {
        self.rows.saturating_sub(self.dead)
    }

    fn live_bytes(&self) -> u64 {
        (u128::from(self.bytes) * u128::from(self.live_rows()) / u128::from(self.rows.max(1))) as u64
    }
}

/// Of one partition's files, those to rewrite together now. `max_rows` bounds the memory that it takes.
pub fn compaction(files: &[FileFacts], thresholds: Thresholds, target_bytes: u64, max_rows: u64) -> Vec<usize> {
    let mut by_size: Vec<usize> = (0..files.len()).collect();
    by_size.sort_by_key(|at| files[*at].live_rows());
    let is_small = |at: &usize| files[*at].live_bytes() < target_bytes / 4 * 3;
    if let Some(rank) = by_size.iter().position(|at| thresholds.is_mostly_dead(files[*at].rows, files[*at].dead)) {
        // Smaller files come along, as long as they at most double the work.
        let own_rows = files[by_size[rank]].live_rows();
        let mut rows_left = own_rows.min(max_rows.saturating_sub(own_rows));
        let riders = by_size[..rank]
            .iter()
            .copied()
            .filter(is_small)
            .take_while(|at| rows_left.checked_sub(files[*at].live_rows()).map(|left| rows_left = left).is_some());
        return riders.chain([by_size[rank]]).collect();
    }
    by_size.retain(is_small);
    let (mut rows, mut bytes, mut best) = (0, 0, 0);
    for (count, file) in (1..).zip(by_size.iter().map(|at| &files[*at])) {
        (rows, bytes) = (rows + file.live_rows(), bytes + file.live_bytes());
        if rows > max_rows {
            break;
        }
        // Files that together reach the target are never merged again.
        let is_final = count > 1 && bytes >= target_bytes / 10 * 9 && bytes <= target_bytes;
        let grows = file.live_rows() * GROWTH <= rows;
        if (is_final && (grows || thresholds.tops_up)) || (count >= thresholds.min_files && grows) {
            best = count;
        }
        if bytes >= target_bytes && best > 0 {
            break;
        }
    }
    by_size.truncate(best);
    by_size
}

/// As many of `wanted` as make about one file.
pub fn first_fitting(
    files: &[FileFacts],
    wanted: impl Iterator<Item = usize>,
    target_bytes: u64,
    max_rows: u64,
) -> Vec<usize> {
    let (mut rows, mut bytes, mut chosen) = (0, 0, Vec::new());
    for at in wanted {
        if bytes < target_bytes && rows + files[at].live_rows() <= max_rows {
            (rows, bytes) = (rows + files[at].live_rows(), bytes + files[at].live_bytes());
            chosen.push(at);
        }
    }
    chosen
}

/// Folding leaves one delete file for each data file, and writes all of them again; so it waits for enough new ones.
pub fn folding_is_due(spare_files: usize, spare_rows: u64, all_rows: u64) -> bool {
    spare_files >= 4 * SPARE_DELETE_FILES || (spare_files >= SPARE_DELETE_FILES && spare_rows * 8 >= all_rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_stay_few_and_rows_are_copied_seldom() {
        let (mut files, mut copied, mut most) = (Vec::new(), 0, 0);
        for _ in 0..10_000 {
            files.push(FileFacts { rows: 100, dead: 0, bytes: 1000 });
            let chosen = compaction(&files, Thresholds::USUAL, 1 << 30, u64::MAX);
            let rows: u64 = chosen.iter().map(|at| files[*at].rows).sum();
            files = (0..files.len())
                .filter(|at| !chosen.contains(at))
                .map(|at| files[at])
                .chain((rows > 0).then_some(FileFacts { rows, dead: 0, bytes: rows * 10 }))
                .collect();
            (copied, most) = (copied + rows, most.max(files.len()));
        }
        // log₃ of 10,000 is 8.4.
        assert!(copied <= 9 * 1_000_000 && most <= 20, "{copied} {most}");
    }

    #[test]
    fn small_files_ride_along_only_within_the_limit_on_rows() {
        let files = [FileFacts { rows: 300, dead: 0, bytes: 1 }, FileFacts { rows: 1000, dead: 500, bytes: 1000 }];
        assert_eq!(compaction(&files, Thresholds::USUAL, 1000, 800), [0, 1]);
        assert_eq!(compaction(&files, Thresholds::USUAL, 1000, 799), [1]);
    }

    #[test]
    fn a_full_file_is_left_alone_until_a_tenth_is_dead() {
        let file = |dead| FileFacts { rows: 1000, dead, bytes: 1000 };
        assert!(compaction(&[file(99); 9], Thresholds::USUAL, 1000, u64::MAX).is_empty());
        assert_eq!(compaction(&[file(0), file(100)], Thresholds::USUAL, 1000, u64::MAX), [1]);
    }
}
