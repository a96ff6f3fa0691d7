//! Paths that were typed for a shell or a browser, and would make a local folder of an odd name.

use std::path::{Component, Path, PathBuf};

use crate::error::{Result, err};

/// Refuses a path with a step such as `s3:`, `~` or `$HOME`, unless something of that name is really there. Any step
/// counts, since the path may have been made absolute, or joined to a root.
pub(crate) fn check_is_local(path: &Path) -> Result<()> {
    let mut so_far = PathBuf::new();
    for step in path.components() {
        so_far.push(step);
        let Component::Normal(name) = step else { continue };
        if let Some(advice) = name.to_str().and_then(advice_for).filter(|_| !so_far.exists()) {
            // The rest is not quoted, since a URL may hold a password or a signature.
            return Err(err!(
                InvalidArgument,
                "a path that starts {so_far:?} has {name:?} as the name of a folder: {advice}"
            ));
        }
    }
    Ok(())
}

fn advice_for(name: &str) -> Option<&'static str> {
    let name = name.trim_start_matches(|c: char| c.is_whitespace() || "\"'\u{feff}".contains(c));
    let is_scheme = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.:".contains(c))
    };
    match name.strip_suffix(':') {
        Some(scheme) if scheme.eq_ignore_ascii_case("file") => Some("write the path without file://"),
        Some(scheme) if is_scheme(scheme) => Some(
            "that is a path, not a URL. Where s3://, gs:// or az:// is taken, give it whole, and in Java as a Location",
        ),
        _ => name.starts_with(['~', '$']).then_some("only a shell expands that, so write the path out"),
    }
}
