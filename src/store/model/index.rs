//! A sharded model's index.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path};

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, Visitor};

/// Each tensor's file, which is sure to lie under the index's folder.
pub(crate) fn parse_index(text: &[u8]) -> Result<BTreeMap<String, String>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: WeightMap,
    }
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err("it is UTF-16; save it as UTF-8".into());
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let WeightMap(homes) =
        serde_json::from_slice::<Index>(text).map_err(|error| error.to_string())?.weight_map;
    let inside = |file: &str| {
        let mut steps = Path::new(file).components();
        !file.is_empty() && steps.all(|step| matches!(step, Component::Normal(_) | Component::CurDir))
    };
    match homes.values().find(|file| !inside(file)) {
        Some(file) => Err(format!("{file:?} is not a file inside the model's folder")),
        None if homes.is_empty() => Err("its weight_map is empty".into()),
        None => Ok(homes),
    }
}

/// A `weight_map` that gives no tensor two homes.
#[derive(Default)]
struct WeightMap(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for WeightMap {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<WeightMap, D::Error> {
        from.deserialize_map(WeightMap::default())
    }
}

impl<'de> Visitor<'de> for WeightMap {
    type Value = WeightMap;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object from tensor names to file names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<WeightMap, A::Error> {
        while let Some((name, file)) = map.next_entry::<String, String>()? {
            if self.0.get(&name).is_some_and(|other| *other != file) {
                return Err(A::Error::custom(format!("{name:?} is put in two files")));
            }
            self.0.insert(name, file);
        }
        Ok(self)
    }
}
