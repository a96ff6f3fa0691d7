//! What reaches the terminal. Names come from checkpoints and other processes, so all of it is escaped.

use std::fmt::Write;
use std::time::SystemTime;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::Bytes;

/// Characters that a terminal acts on, or that hide or reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

pub(super) fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut safe, c| {
        if is_unsafe(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
        safe
    })
}

/// serde_json escapes only the first 32 characters. The others can occur only inside strings.
pub(super) fn json(value: &serde_json::Value) -> String {
    format!("{value:#}\n").chars().fold(String::new(), |mut safe, c| {
        if is_unsafe(c) && c != '\n' {
            let _ = write!(safe, "\\u{:04x}", c as u32);
        } else {
            safe.push(c);
        }
        safe
    })
}

/// Lines and tables.
#[derive(Default)]
pub(super) struct Page(String);

/// `cells![a, b]` is a table's row.
macro_rules! cells {
    ($($cell:expr),+ $(,)?) => { vec![$($cell.to_string()),+] };
}

pub(super) use cells;

impl Page {
    /// One column's long cell must not push every other row off the screen.
    const WIDEST: usize = 64;

    pub fn of(line: &str) -> Page {
        let mut page = Page::default();
        page.line(line);
        page
    }

    pub fn line(&mut self, line: &str) {
        self.0 += &printable(line);
        self.0.push('\n');
    }

    /// Adds nothing if there are no rows.
    pub fn table(&mut self, headings: &[impl ToString], rows: impl IntoIterator<Item = Vec<String>>) {
        let mut lines = vec![headings.iter().map(ToString::to_string).collect::<Vec<_>>()];
        lines.extend(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()));
        if lines.len() == 1 {
            return;
        }
        let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<usize> = (0..headings.len()).filter_map(width).collect();
        self.0.push('\n');
        for line in &lines {
            let pad = |(cell, &width): (&String, &usize)| format!("{cell:<0$}  ", width.min(Self::WIDEST));
            self.0 += line.iter().zip(&widths).map(pad).collect::<String>().trim_end();
            self.0.push('\n');
        }
    }

    pub fn into_string(self) -> String {
        self.0
    }
}

/// A bar on standard error, drawn only if that is a terminal, and cleared when dropped.
pub(super) struct Bar(ProgressBar);

impl Bar {
    pub fn new(doing: &'static str) -> Bar {
        let template = "{msg} [{wide_bar}] {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}";
        let style = ProgressStyle::with_template(template).expect("it is well formed").progress_chars("=> ");
        Bar(ProgressBar::new(0).with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, done: u64, total: u64) {
        self.0.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}

/// `1 buffer`, `2 buffers`.
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `2 buffers, 1.5 GiB`.
pub(super) fn contents(buffers: u64, bytes: u64) -> String {
    format!("{}, {}", count(buffers, "buffer"), Bytes(bytes))
}

pub(super) fn millis(millis: f64) -> String {
    if millis < 1000.0 { format!("{millis:.1} ms") } else { format!("{:.1} s", millis / 1000.0) }
}

/// `2000-02-29 23:59:59 UTC`, or `?` if a manifest claims a time beyond the calendar.
pub(super) fn utc(time: SystemTime) -> String {
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    chrono::DateTime::from_timestamp(seconds as i64, 0).map_or("?".into(), |time| time.to_string())
}

/// A library's number as its release is known, given its name in `LIBRARIES`.
pub(super) fn release(library: &str, number: u32) -> String {
    let three_parts = |major: u32| format!("{}.{}.{}", number / major, number % major / 100, number % 100);
    match library {
        _ if number == 0 => "absent".into(),
        "driver" | "runtime" => format!("CUDA {}.{}", number / 1000, number % 1000 / 10),
        "cusolver" => three_parts(1000),
        // cuDNN before 9 and NCCL before 2.9 gave the minor number one digit.
        _ if number < 10_000 => three_parts(1000),
        _ => three_parts(10_000),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn times_are_dates_where_the_calendar_has_them() {
        for (seconds, date) in
            [(0, "1970-01-01 00:00:00 UTC"), (951_868_799, "2000-02-29 23:59:59 UTC"), (u64::MAX / 1000, "?")]
        {
            assert_eq!(utc(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)), date);
        }
    }

    #[test]
    fn each_library_has_its_own_encoding() {
        for (library, number, expected) in [
            ("driver", 12_080, "CUDA 12.8"),
            ("cublas", 130_002, "13.0.2"),
            ("cusolver", 11_703, "11.7.3"),
            ("cudnn", 91_300, "9.13.0"),
            ("cudnn", 8907, "8.9.7"),
            ("nccl", 22_707, "2.27.7"),
            ("nccl", 0, "absent"),
        ] {
            assert_eq!(release(library, number), expected);
        }
    }
}
