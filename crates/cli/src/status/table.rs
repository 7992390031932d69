//! Columns that are as wide as their cells.

use std::fmt::{self, Display, Formatter};

pub struct Table<const COLUMNS: usize> {
    /// A title that starts with `>` aligns its column to the right.
    pub titles: [&'static str; COLUMNS],
    pub rows: Vec<[String; COLUMNS]>,
}

impl<const COLUMNS: usize> Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        /// A longer cell pushes the rest of its own row aside.
        const WIDEST: usize = 48;
        let titles = self.titles.map(|title| title.trim_start_matches('>').to_owned());
        let rows = || [&titles].into_iter().chain(&self.rows);
        let widest = |column: usize| rows().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0);
        let widths: [usize; COLUMNS] = std::array::from_fn(widest);
        for row in rows() {
            let cell = |((text, width), title): ((&String, usize), &str)| {
                if title.starts_with('>') { format!("  {text:>width$}") } else { format!("  {text:<width$}") }
            };
            writeln!(f, "{}", String::from_iter(row.iter().zip(widths).zip(self.titles).map(cell)).trim_end())?;
        }
        Ok(())
    }
}
