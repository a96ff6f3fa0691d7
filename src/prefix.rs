//! Looking things up by scope. A scope's prefix is empty, for the root, or ends in `/`.
//!
//! Each search visits only what it returns, so that the number of scopes costs nothing.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use crate::error::{Result, ensure};

/// The longest full name, in bytes of UTF-8.
const MAX_NAME: usize = 4096;

pub(crate) fn check_name(name: &str) -> Result<()> {
    ensure!(!name.is_empty(), InvalidArgument, "a name cannot be empty");
    ensure!(
        name.len() <= MAX_NAME,
        InvalidArgument,
        "a name, with its scope's, has at most {MAX_NAME} bytes, not {}",
        name.len()
    );
    Ok(())
}

pub(crate) type PrefixMap<V> = BTreeMap<Arc<str>, V>;

/// Whether one of two scopes is, or is inside, the other.
pub(crate) fn are_related(a: &str, b: &str) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

pub(crate) trait ByPrefix<V> {
    /// The entries of the scopes that contain `name`, outermost first. A scope contains its own prefix.
    fn above<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a Arc<str>, &'a V)>
    where
        V: 'a;

    /// The entries whose keys start with `prefix`, in order.
    fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a Arc<str>, &'a V)>
    where
        V: 'a;

    /// The entries of a scope, of those around it and of those inside it.
    fn related<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a Arc<str>, &'a V)>
    where
        V: 'a,
    {
        self.above(prefix).filter(|(key, _)| key.len() < prefix.len()).chain(self.under(prefix))
    }

    fn remove_under(&mut self, prefix: &str) -> PrefixMap<V>;
}

impl<V> ByPrefix<V> for PrefixMap<V> {
    fn above<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a Arc<str>, &'a V)>
    where
        V: 'a,
    {
        let ends = [0].into_iter().chain(name.match_indices('/').map(|(at, _)| at + 1));
        ends.filter_map(|end| self.get_key_value(&name[..end]))
    }

    fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a Arc<str>, &'a V)>
    where
        V: 'a,
    {
        let from = self.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix))
    }

    fn remove_under(&mut self, prefix: &str) -> PrefixMap<V> {
        let keys: Vec<Arc<str>> = self.under(prefix).map(|(key, _)| key.clone()).collect();
        keys.iter().filter_map(|key| self.remove_entry(key)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_is_related_to_those_around_and_inside_it_and_not_to_one_with_a_longer_name() {
        let mut map: PrefixMap<()> =
            ["", "a/", "a/b/", "a/b/c/", "a/bb/", "ab/"].map(|key| (key.into(), ())).into();
        let keys =
            |found: Vec<(&Arc<str>, &())>| found.iter().map(|(key, _)| key.to_string()).collect::<Vec<_>>();
        assert_eq!(keys(map.related("a/b/").collect()), ["", "a/", "a/b/", "a/b/c/"]);
        assert_eq!(keys(map.above("a/bb").collect()), ["", "a/"]);
        assert_eq!(map.remove_under("a/").len(), 4);
        assert_eq!(keys(map.related("").collect()), ["", "ab/"]);
    }
}
