//! What a command prints: a table for people, or JSON for scripts. Progress and warnings go to stderr.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::presets::NOTHING;
use serde::Serialize;

/// The value of `-o`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

impl Output {
    /// Prints `report` as JSON, or what `as_text` makes of it.
    pub fn print<T: Serialize>(self, report: &T, as_text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = match self {
            Self::Json => serde_json::to_string_pretty(report)?,
            Self::Table => as_text(report),
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

/// Columns as kubectl prints them. Cells may hold users' text, so control characters are escaped.
pub fn table<const N: usize>(
    headers: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    grid(
        headers.map(str::to_owned).into(),
        rows.into_iter().map(Vec::from),
    )
}

/// A table whose columns depend on the data.
pub fn grid(headers: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(NOTHING)
        .set_header(headers.into_iter().map(printable));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(printable)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

fn printable(cell: String) -> String {
    if cell.contains(char::is_control) {
        cell.escape_debug().to_string()
    } else {
        cell
    }
}
