//! Reading values as people type them. Where a value could mean two things, it is refused.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::backend::{Backend, GRANULE};
use crate::checkpoint::SuspendLevel;

/// The error completes "must be ...".
pub(crate) type Parsed<T> = Result<T, &'static str>;

/// Drops the spaces, and the quotes that env files and templates leave in.
pub(crate) fn tidy(text: &str) -> &str {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text).trim()
}

pub(crate) fn number<T: FromStr>(text: &str) -> Parsed<T> {
    text.parse().map_err(|_| "a whole number, 0 or more")
}

pub(crate) fn text(text: &str) -> Parsed<String> {
    (!text.is_empty()).then(|| text.to_owned()).ok_or("more than blanks")
}

pub(crate) fn flag(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("true or false"),
    }
}

pub(crate) fn backend(text: &str) -> Parsed<Backend> {
    let all = [Backend::Auto, Backend::Cuda, Backend::Host];
    all.into_iter().find(|backend| backend.name() == text.to_lowercase()).ok_or("auto, cuda or host")
}

pub(crate) fn suspend_level(text: &str) -> Parsed<SuspendLevel> {
    match text.to_lowercase().as_str() {
        "memory" => Ok(SuspendLevel::Memory),
        "full" => Ok(SuspendLevel::Full),
        _ => Err("memory or full"),
    }
}

pub(crate) fn list<T>(text: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let items =
        bare.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|item| !item.is_empty());
    let items = items.map(item).collect::<Parsed<Vec<T>>>().ok().filter(|items| !items.is_empty());
    items.ok_or("a list of whole numbers, such as 0,1")
}

/// Splits `1.5 GiB` into its number and unit, and multiplies exactly, rounding down.
fn scaled(text: &str, unit_size: impl Fn(&str) -> Option<u128>) -> Option<u64> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && !"._".contains(c)).unwrap_or(text.len()));
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let size = unit_size(&unit.trim().to_lowercase()).filter(|&size| size > 1 || fraction.is_empty())?;
    let value = digits.checked_mul(size)? / 10u128.checked_pow(fraction.len() as u32)?;
    i64::try_from(value).ok().map(|value| value as u64)
}

/// Every unit is a power of 1024, as in the JVM's own flags: `512m`, `512MB` and `512 MiB` are the same.
pub(crate) fn bytes(text: &str) -> Parsed<u64> {
    let unit_size = |unit: &str| {
        if ["", "b", "byte", "bytes"].contains(&unit) {
            return Some(1);
        }
        let (power, rest) =
            (1..).zip("kmgt".chars()).find_map(|(power, c)| Some((power, unit.strip_prefix(c)?)))?;
        ["", "b", "i", "ib"].contains(&rest).then(|| 1 << (10 * power))
    };
    scaled(text, unit_size).ok_or("a size such as 512m, 8g or 1.5 GiB")
}

pub(crate) fn positive_bytes(text: &str) -> Parsed<u64> {
    Some(bytes(text)?).filter(|&bytes| bytes > 0).ok_or("more than 0; leave it unset for no limit")
}

pub(crate) fn mapped_bytes(text: &str) -> Parsed<u64> {
    Some(bytes(text)?)
        .filter(|&bytes| bytes >= GRANULE)
        .ok_or("at least 2m, the least that a driver maps; leave it unset for no limit")
}

/// A shell has not seen a setting, so what only a shell or a browser would understand is refused.
pub(crate) fn folder(text: &str) -> Parsed<PathBuf> {
    let is_plain = !text.is_empty()
        && !text.starts_with(['~', '$'])
        && !text.split('/').next().is_some_and(|it| it.ends_with(':'));
    is_plain.then(|| text.into()).ok_or("the path of a local folder, written out: no URL, ~ or variable")
}

pub(crate) fn duration(text: &str) -> Parsed<Duration> {
    const SECOND: u128 = 1_000_000_000;
    let unit_size = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" => Some(1000),
        "ms" | "millis" | "millisecond" | "milliseconds" => Some(SECOND / 1000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600 * SECOND),
        "d" | "day" | "days" => Some(86_400 * SECOND),
        _ => None,
    };
    // `PT30S` is how a Java `Duration` prints.
    let lower = text.to_lowercase();
    let mut rest = lower.strip_prefix("pt").unwrap_or(&lower);
    let mut total = (rest == "0").then_some(0);
    while !rest.is_empty() && rest != "0" {
        let unit = rest.find(char::is_alphabetic).unwrap_or(rest.len());
        let (part, more) =
            rest.split_at(rest[unit..].find(|c: char| c.is_ascii_digit()).map_or(rest.len(), |at| unit + at));
        total = scaled(part, unit_size).and_then(|nanos| total.unwrap_or(0u64).checked_add(nanos));
        rest = if total.is_some() { more } else { "" };
    }
    total.map(Duration::from_nanos).ok_or("a time with its unit, such as 500ms, 30s or 10m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in
            ["8g", "8G", "8 GiB", "8gb", " 8Gi\r\n", "8192MB", "\"8g\"", "8\u{a0}GB", "8589934592", "8_192 m"]
        {
            assert_eq!(bytes(tidy(text)), Ok(8 << 30), "{text:?}");
        }
        assert_eq!(bytes("1.5k"), Ok(1536));
        for text in ["", "g", "-1g", "1,5g", "1.5", "8 gigs", "8gg", "1.2.3k", "9999999t", "1e9", "50%"] {
            assert!(bytes(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn times_need_a_unit() {
        for text in ["90s", "90 S", "1.5min", "90000ms", "1m30s", "1 min 30 sec", "PT1M30S", "90 Seconds"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text:?}");
        }
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for text in ["", "30", "1m30", "-5s", "s", "5 weeks", "1,5s", "999999999d"] {
            assert!(duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn lists_take_commas_or_spaces() {
        for text in ["0,2", "0, 2,", "0 2", "[0, 2]"] {
            assert_eq!(list(text, number::<usize>), Ok(vec![0, 2]), "{text:?}");
        }
        assert!(list("0,-1", number::<usize>).is_err() && list(",", number::<usize>).is_err());
    }
}
