//! Narrowing a model to the tensors that were asked for.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound::{Included, Unbounded};

use super::Model;
use crate::error::{Error, Result, err};

impl Model {
    /// Leaves the tensors that some pattern matches: a name, or the start of names followed by `*`. Each pattern has
    /// to match, so that a slip never loads less than was meant.
    pub fn choose(&mut self, patterns: &[String]) -> Result<()> {
        let tensors = self.files.iter().flat_map(|file| &file.tensors);
        let all: BTreeSet<&str> = tensors.map(|(_, tensor)| tensor.name.as_str()).collect();
        let mut chosen = HashSet::new();
        for pattern in patterns {
            let matches = |name: &&str| {
                pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
            };
            let from = pattern.strip_suffix('*').unwrap_or(pattern);
            let mut found =
                all.range::<str, _>((Included(from), Unbounded)).copied().take_while(matches).peekable();
            found.peek().ok_or_else(|| self.no_match(pattern, &all))?;
            chosen.extend(found);
        }
        let left_out: HashSet<String> =
            all.iter().filter(|name| !chosen.contains(*name)).map(|&name| name.to_owned()).collect();
        for file in &mut self.files {
            file.tensors.retain(|(_, tensor)| !left_out.contains(&tensor.name));
            file.metadata.retain(|_, tied_to| !left_out.contains(tied_to));
        }
        Ok(())
    }

    fn no_match(&self, pattern: &str, all: &BTreeSet<&str>) -> Error {
        let tie = self.files.iter().find_map(|file| file.metadata.get(pattern));
        if let Some(stored) = tie.filter(|stored| all.contains(stored.as_str())) {
            return err!(
                Checkpoint,
                "the model stores {pattern:?} under its tied name {stored:?}; choose that"
            );
        }
        let shared = |name: &str| name.bytes().zip(pattern.bytes()).take_while(|(a, b)| a == b).count();
        match all.iter().rev().max_by_key(|name| shared(name)) {
            Some(near) => err!(
                Checkpoint,
                "no tensor of the model matches {pattern:?}; it has names such as {near:?}. Give a whole name, \
                 or the start of names with * at the end"
            ),
            None => err!(Checkpoint, "no tensor matches {pattern:?}, since the model has none"),
        }
    }
}
