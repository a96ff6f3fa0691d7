//! What loaded models said of themselves, kept until an export.

use std::collections::BTreeMap;

use super::safetensors::Metadata;

/// By the prefix of the scope that each model was loaded into, relative to the one that is saved or exported.
pub(crate) type ByScope = BTreeMap<String, Metadata>;

/// The metadata of one file that holds all of those scopes. Of an inner scope's, only the other names of tied tensors
/// still mean anything. A name that has become a buffer of its own is no longer tied.
pub(crate) fn flatten(by_scope: &ByScope, is_buffer: impl Fn(&str) -> bool) -> Metadata {
    let mut all = Metadata::new();
    for (inner, metadata) in by_scope {
        for (key, value) in metadata {
            let (key, value) = (format!("{inner}{key}"), format!("{inner}{value}"));
            let is_tie = is_buffer(&value);
            if (is_tie && !is_buffer(&key)) || (!is_tie && inner.is_empty()) {
                all.insert(key, value);
            }
        }
    }
    all
}
