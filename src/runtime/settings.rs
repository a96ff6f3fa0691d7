//! The table of settings. Each arrives as text from one of three sources, and is sealed when the runtime opens.

use std::path::PathBuf;
use std::time::Duration;

use super::values::{self, Parsed};
use crate::backend::Selection;
use crate::checkpoint::SuspendLevel;
use crate::error::{Result, ensure, err};
use crate::memory::Limits;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub selection: Selection,
    pub limits: Limits,
    pub spill_to: Option<PathBuf>,
    pub acquire_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub cut_timeout: Option<Duration>,
    pub suspend_when_idle: Option<Duration>,
    pub suspend_level: Option<SuspendLevel>,
    pub control_address: Option<String>,
    pub control_root: Option<String>,
    /// Whether the JVM records where each lease and buffer came from.
    pub leak_detection: bool,
    pub no_jmx: bool,
}

type Apply = fn(&mut Settings, &str) -> Parsed<()>;

const TABLE: &[(&str, Apply)] = &[
    ("backend", |s, text| values::backend(text).map(|v| s.selection.backend = v)),
    ("devices", |s, text| values::list(text, values::number).map(|v| s.selection.ordinals = Some(v))),
    ("hostDevices", |s, text| values::number(text).map(|v| s.selection.host_devices = Some(v))),
    ("hostPeers", |s, text| super::devices::topology(text).map(|v| s.selection.host_peers = Some(v))),
    ("partitions", |s, text| values::list(text, values::number).map(|v| s.selection.partitions = v)),
    ("memoryLimit", |s, text| values::positive_bytes(text).map(|v| s.limits.buffers = Some(v))),
    ("mappedLimit", |s, text| values::mapped_bytes(text).map(|v| s.limits.mapped = Some(v))),
    ("hostMemoryLimit", |s, text| values::bytes(text).map(|v| s.limits.host = Some(v))),
    ("spillTo", |s, text| values::folder(text).map(|v| s.spill_to = Some(v))),
    ("acquireTimeout", |s, text| values::duration(text).map(|v| s.acquire_timeout = Some(v))),
    ("idleTimeout", |s, text| values::duration(text).map(|v| s.idle_timeout = Some(v))),
    ("cutTimeout", |s, text| values::duration(text).map(|v| s.cut_timeout = Some(v))),
    ("suspendWhenIdle", |s, text| values::duration(text).map(|v| s.suspend_when_idle = Some(v))),
    ("suspendLevel", |s, text| values::suspend_level(text).map(|v| s.suspend_level = Some(v))),
    ("controlAddress", |s, text| values::text(text).map(|v| s.control_address = Some(v))),
    ("controlRoot", |s, text| values::text(text).map(|v| s.control_root = Some(v))),
    ("leakDetection", |s, text| values::flag(text).map(|v| s.leak_detection = v)),
    ("jmx", |s, text| values::flag(text).map(|v| s.no_jmx = !v)),
    // Java reads this one itself, before there is a library to ask.
    ("nativeDir", |_, _| Ok(())),
];

/// The words for defaults that no value spells.
const DEFAULTS: &[(&str, &str)] = &[
    ("devices", "all"),
    ("hostPeers", "all"),
    ("partitions", "none"),
    ("memoryLimit", "none"),
    ("mappedLimit", "none"),
    ("hostMemoryLimit", "none"),
    ("spillTo", "none"),
    ("suspendWhenIdle", "off"),
    ("controlAddress", "none"),
];

/// Whatever is off by default takes every word for off. YAML turns a bare `off` into `false`.
fn means_default(key: &str, value: &str) -> bool {
    const OFF: [&str; 7] = ["off", "none", "no", "false", "never", "disabled", "null"];
    let is_off = OFF.contains(&value)
        || (key == "suspendWhenIdle" && values::duration(value).is_ok_and(|it| it.is_zero()));
    DEFAULTS
        .iter()
        .any(|&(own, default)| own == key && (default == value || (is_off && OFF.contains(&default))))
}

/// In order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Builder,
    #[cfg(any(feature = "jvm", test))]
    Property,
    Variable,
}

/// One setting as it was typed.
#[derive(Clone, Debug)]
pub(crate) struct GivenSetting {
    pub source: Origin,
    pub key: String,
    pub value: String,
}

/// `ctxpool.memoryLimit`, `memory-limit` and `CTXPOOL_MEMORY_LIMIT` are all `memorylimit`.
fn plain(key: &str) -> String {
    let key: String = key.chars().filter(|c| !"._-".contains(*c) && !c.is_whitespace()).collect();
    let key = key.to_lowercase();
    key.strip_prefix("ctxpool").unwrap_or(&key).to_owned()
}

impl GivenSetting {
    pub fn environment() -> impl Iterator<Item = GivenSetting> {
        std::env::vars_os().filter_map(|(key, value)| {
            let key = key.into_string().ok().filter(|key| key.to_uppercase().starts_with("CTXPOOL_"))?;
            Some(GivenSetting { source: Origin::Variable, key, value: value.to_string_lossy().into_owned() })
        })
    }

    /// An empty variable or property is how shells and templates leave one unset.
    fn is_set(&self) -> bool {
        self.source == Origin::Builder || !values::tidy(&self.value).is_empty()
    }
}

impl Settings {
    pub fn resolve(given: &[GivenSetting]) -> Result<Settings> {
        for unknown in
            given.iter().filter(|given| !TABLE.iter().any(|(key, _)| plain(key) == plain(&given.key)))
        {
            let known = TABLE.iter().map(|(key, _)| *key).collect::<Vec<_>>().join(", ");
            let message = format!("{} is not a ctxpool setting. The settings are {known}", unknown.key);
            // The environment is shared: Kubernetes fills it from the names of services, for one.
            ensure!(unknown.source == Origin::Variable, InvalidArgument, "{message}");
            log::warn!("{message}");
        }
        for folder in given.iter().filter(|given| plain(&given.key) == "nativedir") {
            ensure!(
                folder.source == Origin::Variable
                    || (folder.source != Origin::Builder && folder.key == "ctxpool.nativeDir"),
                InvalidArgument,
                "{} comes too late, as the library is loaded by now. Use -Dctxpool.nativeDir or CTXPOOL_NATIVE_DIR",
                folder.key
            );
        }
        let mut settings = Settings::default();
        for (key, apply) in TABLE {
            let candidates =
                given.iter().rev().filter(|given| plain(&given.key) == plain(key) && given.is_set());
            let chosen = candidates.min_by_key(|given| given.source);
            let is_default =
                |given: &GivenSetting| means_default(key, &values::tidy(&given.value).to_lowercase());
            if let Some(GivenSetting { key, value, .. }) = chosen.filter(|given| !is_default(given)) {
                apply(&mut settings, values::tidy(value)).map_err(|expected| {
                    err!(InvalidArgument, "{key} is {value:?}, but must be {expected}")
                })?;
            }
        }
        if settings.control_address.is_some() {
            ensure!(
                cfg!(feature = "grpc"),
                Unsupported,
                "controlAddress is set, but this build lacks the feature grpc"
            );
            ensure!(
                settings.control_root.is_some(),
                InvalidArgument,
                "controlAddress is set, so set controlRoot too: the folder that checkpoints must lie under"
            );
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(given: &[(Origin, &str, &str)]) -> Result<Settings> {
        let given = given.iter().map(|&(source, key, value)| GivenSetting {
            source,
            key: key.into(),
            value: value.into(),
        });
        Settings::resolve(&given.collect::<Vec<_>>())
    }

    #[test]
    fn whatever_is_off_by_default_takes_every_word_for_off() {
        for word in ["off", "OFF", "false", "No", "none", "never", "disabled", "'null'", "0", "0s", "PT0S"] {
            let given =
                [(Origin::Builder, "suspendWhenIdle", word), (Origin::Variable, "suspendWhenIdle", "1m")];
            assert_eq!(resolve(&given).unwrap().suspend_when_idle, None, "{word}");
        }
        assert_eq!(resolve(&[(Origin::Builder, "spillTo", "off")]).unwrap().spill_to, None);
        assert!(resolve(&[(Origin::Builder, "suspendWhenIdle", "on")]).is_err());
        assert!(resolve(&[(Origin::Builder, "cutTimeout", "off")]).is_err());
    }

    #[test]
    fn the_builder_beats_properties_which_beat_variables() {
        let all = [
            (Origin::Variable, "CTXPOOL_MEMORY_LIMIT", "3k"),
            (Origin::Property, "ctxpool.memory-limit", "2k"),
            (Origin::Builder, "memoryLimit", "9k"),
            (Origin::Builder, "memoryLimit", "1k"),
        ];
        let limits = [1, 2, 4].map(|count| resolve(&all[..count]).unwrap().limits.buffers);
        assert_eq!(limits, [Some(3072), Some(2048), Some(1024)]);
    }

    #[test]
    fn the_word_for_a_default_undoes_a_weaker_source() {
        for &(key, word) in DEFAULTS {
            let typed = format!(" {} ", word.to_uppercase());
            let settings = resolve(&[(Origin::Variable, key, "?"), (Origin::Property, key, &typed)]);
            assert_eq!(format!("{:?}", settings.unwrap()), format!("{:?}", Settings::default()));
        }
        assert!(resolve(&[(Origin::Property, "devices", "none")]).is_err());
    }

    #[test]
    fn a_native_folder_that_the_loader_never_saw_is_refused() {
        resolve(&[
            (Origin::Property, "ctxpool.nativeDir", "/a"),
            (Origin::Variable, "CTXPOOL_NATIVE_DIR", "/a"),
        ])
        .unwrap();
        for unseen in
            [(Origin::Builder, "ctxpool.nativeDir", "/a"), (Origin::Property, "ctxpool.native-dir", "/a")]
        {
            assert!(resolve(&[unseen]).unwrap_err().to_string().contains("too late"));
        }
    }

    #[test]
    fn a_bad_value_is_named_with_its_key_as_typed() {
        let error = resolve(&[(Origin::Variable, "CTXPOOL_IDLE_TIMEOUT", "30")]).unwrap_err().to_string();
        assert!(error.contains("CTXPOOL_IDLE_TIMEOUT is \"30\"") && error.contains("unit"), "{error}");
    }

    #[test]
    fn an_unknown_property_is_refused_and_an_unknown_or_empty_variable_is_not() {
        let error = resolve(&[(Origin::Property, "ctxpool.memLimit", "1g")]).unwrap_err().to_string();
        assert!(error.contains("ctxpool.memLimit") && error.contains("memoryLimit"), "{error}");
        let variables =
            [(Origin::Variable, "CTXPOOL_SERVICE_HOST", "x"), (Origin::Variable, "CTXPOOL_DEVICES", " ")];
        assert_eq!(resolve(&variables).unwrap().selection.ordinals, None);
    }
}
