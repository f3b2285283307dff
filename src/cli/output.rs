//! Standard output: rows as a table, JSON lines or CSV.

use std::io::{BufWriter, ErrorKind, IsTerminal, Stdout, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::ArrayRef;
use clap::ValueEnum;

use crate::change::{Column, render};
use crate::error::{Error, Result, excerpt};
use crate::observe::escape_controls;

/// A table's columns are as wide as its widest cell, so it is printed in pages.
const PAGE_ROWS: usize = 1000;
const CELL_CHARS: usize = 60;

/// Set once the reader has gone, as `head` does. The command still does its work, and its exit status still counts.
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

pub fn is_closed() -> bool {
    IS_CLOSED.load(Relaxed)
}

fn written(result: std::io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => IS_CLOSED.store(true, Relaxed),
        result => result.map_err(|error| Error::stop(format!("cannot write the output: {error}")))?,
    }
    Ok(())
}

pub fn print(text: impl std::fmt::Display) -> Result<()> {
    written(writeln!(std::io::stdout(), "{text}"))
}

pub fn print_table(header: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_preset("     ─             ").set_header(header.iter().map(|name| escape_controls(name.as_ref())));
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| escape_controls(cell)).collect::<Vec<_>>()));
    print(table.trim_fmt())
}

/// JSON escapes only the first 32 control characters, and a terminal obeys the others too.
pub fn safe_json(json: String) -> String {
    let is_control = |character: char| ('\u{7f}'..='\u{9f}').contains(&character);
    if !json.contains(is_control) {
        return json;
    }
    json.chars()
        .map(|character| if is_control(character) { format!("\\u{:04x}", character as u32) } else { character.into() })
        .collect()
}

pub struct RowPrinter {
    format: Format,
    columns: Vec<Column>,
    out: BufWriter<Stdout>,
    page: Vec<Vec<String>>,
    rows: usize,
}

impl RowPrinter {
    pub fn new(format: Format, columns: Vec<Column>) -> Result<Self> {
        let names: Vec<Option<String>> = columns.iter().map(|column| Some(column.name.clone())).collect();
        let mut printer = Self { format, columns, out: BufWriter::new(std::io::stdout()), page: Vec::new(), rows: 0 };
        if format == Format::Csv {
            printer.csv_line(names)?;
        }
        Ok(printer)
    }

    /// A null is an empty field, and an empty string is quoted, as PostgreSQL writes them.
    fn csv_line(&mut self, cells: Vec<Option<String>>) -> Result<()> {
        let is_terminal = self.out.get_ref().is_terminal();
        let field = |text: String| {
            let text = if is_terminal { escape_controls(&text) } else { text };
            if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
                format!("\"{}\"", text.replace('"', "\"\""))
            } else {
                text
            }
        };
        written(writeln!(
            self.out,
            "{}",
            cells.into_iter().map(|cell| cell.map(field).unwrap_or_default()).collect::<Vec<_>>().join(",")
        ))
    }

    pub fn rows(&mut self, arrays: &[ArrayRef]) -> Result<()> {
        for row in 0..arrays.first().map_or(0, |own| own.len()) {
            self.row(arrays, row)?;
        }
        Ok(())
    }

    pub fn row(&mut self, arrays: &[ArrayRef], row: usize) -> Result<()> {
        // Printing rows is all that these commands do, and their reader has all that it wanted.
        if is_closed() {
            std::process::exit(0);
        }
        self.rows += 1;
        let cells = self.columns.iter().zip(arrays);
        match self.format {
            Format::Jsonl => written(writeln!(
                self.out,
                "{}",
                safe_json(render::object(
                    cells.map(|(column, array)| (column.name.clone(), render::json(array, &column.kind, row)))
                ))
            )),
            Format::Csv => self.csv_line(cells.map(|(column, array)| render::text(array, &column.kind, row)).collect()),
            Format::Table => {
                self.page.push(
                    cells
                        .map(|(column, array)| {
                            render::text(array, &column.kind, row)
                                .map_or_else(|| "NULL".into(), |text| excerpt(&text, CELL_CHARS))
                        })
                        .collect(),
                );
                if self.page.len() == PAGE_ROWS { self.print_page() } else { Ok(()) }
            }
        }
    }

    fn print_page(&mut self) -> Result<()> {
        print_table(&self.columns.iter().map(|column| &column.name).collect::<Vec<_>>(), std::mem::take(&mut self.page))
    }

    pub fn finish(mut self) -> Result<()> {
        if self.format == Format::Table && (self.rows == 0 || !self.page.is_empty()) {
            self.print_page()?;
        }
        written(self.out.flush())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Jsonl,
    Csv,
}
