//! What a lease or a call may read or change, which decides the cuts that hold it.

use std::fmt;
use std::sync::Arc;

use crate::prefix::{ByPrefix, PrefixMap, are_related};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Touch {
    /// Any named buffer.
    #[default]
    Everything,
    /// The named buffers of these scopes, none of which is the root.
    Under(Arc<[Arc<str>]>),
    /// The buffer of this name.
    Name(Arc<str>),
    /// The driver but no named buffer, so only suspension holds it.
    Driver,
}

impl Touch {
    pub fn under(prefixes: impl IntoIterator<Item = Arc<str>>) -> Touch {
        let prefixes: Arc<[Arc<str>]> = prefixes.into_iter().collect();
        let is_all = prefixes.is_empty() || prefixes.iter().any(|prefix| prefix.is_empty());
        if is_all { Touch::Everything } else { Touch::Under(prefixes) }
    }

    /// The names of the scopes that a lease named.
    pub fn scopes(&self) -> impl Iterator<Item = &str> {
        let prefixes = if let Touch::Under(prefixes) = self { &prefixes[..] } else { &[] };
        prefixes.iter().map(|prefix| &prefix[..prefix.len() - 1])
    }

    /// Whether it may touch a buffer of that scope.
    pub fn reaches(&self, prefix: &str) -> bool {
        match self {
            Touch::Everything => true,
            Touch::Under(own) => own.iter().any(|own| are_related(own, prefix)),
            Touch::Name(name) => name.starts_with(prefix),
            Touch::Driver => false,
        }
    }

    /// Whether it may touch the buffer, or the whole of the scope, that has this full name.
    pub fn contains(&self, name: &str) -> bool {
        match self {
            Touch::Everything => true,
            Touch::Under(own) => own.iter().any(|own| name.starts_with(&**own)),
            Touch::Name(own) => **own == *name,
            Touch::Driver => false,
        }
    }

    /// Whether it touches nothing outside that scope.
    pub(super) fn is_within(&self, prefix: &str) -> bool {
        match self {
            Touch::Everything => prefix.is_empty(),
            Touch::Under(own) => own.iter().all(|own| own.starts_with(prefix)),
            Touch::Name(_) | Touch::Driver => true,
        }
    }

    /// The entries of the scopes that it reaches, some perhaps twice.
    pub(super) fn among<'a, V>(
        &'a self,
        map: &'a PrefixMap<V>,
    ) -> Box<dyn Iterator<Item = (&'a Arc<str>, &'a V)> + 'a> {
        match self {
            Touch::Everything => Box::new(map.iter()),
            Touch::Under(own) => Box::new(own.iter().flat_map(|own| map.related(own))),
            Touch::Name(name) => Box::new(map.above(name)),
            Touch::Driver => Box::new(std::iter::empty()),
        }
    }
}

/// The scopes that a lease named, as in messages: `scope "a"`, or `scopes "a", "b"`.
impl fmt::Display for Touch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.scopes().map(|name| format!("{name:?}")).collect();
        write!(f, "scope{} {}", if names.len() == 1 { "" } else { "s" }, names.join(", "))
    }
}
