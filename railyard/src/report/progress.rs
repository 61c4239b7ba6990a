//! Showing the progress of long work.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A line on stderr, if stderr is a terminal. The line is cleared when the bar is dropped.
pub fn progress(work: String, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {pos}/{len}"),
        None => (ProgressBar::new_spinner(), "{spinner} {msg}: {pos}"),
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style)
        .with_message(work)
        .with_finish(ProgressFinish::AndClear)
}
