//! Where CUDA's libraries and headers lie inside an installation, which is called its home.
//!
//! | Installed by | Home | Libraries | Headers |
//! |---|---|---|---|
//! | NVIDIA's packages | `/usr/local/cuda` | `lib64` | `include` |
//! | conda | the environment | `lib` | `targets/*/include` |
//! | pip | `site-packages/nvidia` | `*/lib` | `*/include` |
//!
//! For pip, the environment, its `site-packages` and any folder in `nvidia` count as that home too.

use std::path::{Path, PathBuf};

const VARIABLES: [&str; 2] = ["CUDA_HOME", "CUDA_PATH"];

/// The homes that are searched, in order. A relative one would load code from the working directory.
pub(super) fn configured() -> Vec<PathBuf> {
    let homes = VARIABLES.into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    homes.filter(|home| home.is_absolute()).chain(["/usr/local/cuda".into()]).collect()
}

pub(super) fn library_folders(homes: &[PathBuf]) -> Vec<PathBuf> {
    existing(homes, &["lib64", "lib"])
}

/// For the compiler of CUDA `major`. Since 13, the headers of libcu++, CUB and Thrust are in `cccl`.
pub(super) fn include_folders(homes: &[PathBuf], major: u32) -> Vec<PathBuf> {
    let mut folders = existing(homes, &["include", "include/cccl"]);
    // pip puts the wheels of both releases side by side, and a compiler needs its own release's headers.
    folders.sort_by_cached_key(|folder| (major == 13) != folder.iter().any(|part| part == "cu13"));
    folders
}

fn existing(homes: &[PathBuf], names: &[&str]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for prefix in homes.iter().flat_map(|home| prefixes(home)) {
        for folder in names.iter().map(|name| prefix.join(name)) {
            if folder.is_dir() && !found.contains(&folder) {
                found.push(folder);
            }
        }
    }
    found
}

/// The folders of a home that may have a `lib` and an `include`.
fn prefixes(home: &Path) -> Vec<PathBuf> {
    let mut wheels = vec![home.join("nvidia")];
    wheels.extend(home.ancestors().take(2).filter(|folder| folder.ends_with("nvidia")).map(PathBuf::from));
    wheels.extend(children(&home.join("lib"), "python3").iter().map(|it| it.join("site-packages/nvidia")));

    let mut prefixes = vec![home.to_owned()];
    // A toolkit for cross-compiling has other processors' targets too.
    let targets: &[&str] = if cfg!(target_arch = "aarch64") { &["sbsa", "aarch64"] } else { &["x86_64"] };
    prefixes.extend(targets.iter().map(|target| home.join(format!("targets/{target}-linux"))));
    prefixes.extend(wheels.iter().flat_map(|folder| children(folder, "")));
    prefixes
}

/// What a folder has whose name begins with `start`, in order.
fn children(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Homes that a user may have without having named them, the likeliest first. Runs the `PATH`'s Python.
#[cfg(feature = "cli")]
pub(super) fn unconfigured() -> Vec<PathBuf> {
    use std::process::{Command, Stdio};

    let named = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().chain(VARIABLES).filter_map(std::env::var_os);
    let mut homes: Vec<_> = named.filter_map(|home| std::path::absolute(home).ok()).collect();
    for python in ["python3", "python"] {
        let mut command = Command::new(python);
        command.args(["-c", r"import sys; print(sys.prefix, *sys.path, sep='\n')"]).stdin(Stdio::null());
        let Ok(output) = command.output() else { continue };
        let listing = String::from_utf8_lossy(&output.stdout);
        let mut folders = listing.lines().map(Path::new).filter(|folder| folder.is_absolute());
        let prefix = folders.next().map(PathBuf::from);
        // Some of PyTorch's wheels hold CUDA's libraries themselves.
        homes.extend(
            folders.flat_map(|packages| ["nvidia", "torch"].map(|it| packages.join(it))).chain(prefix),
        );
    }
    homes.extend(children(Path::new("/usr/local"), "cuda-").into_iter().rev());
    homes.push("/opt/cuda".into());
    homes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compiler_gets_the_headers_of_its_own_release_first() {
        let site = tempfile::tempdir().unwrap();
        let [twelve, thirteen, cccl] = ["cuda_runtime/include", "cu13/include", "cu13/include/cccl"]
            .map(|folder| site.path().join("nvidia").join(folder));
        [&twelve, &cccl].into_iter().try_for_each(std::fs::create_dir_all).unwrap();
        let homes = [site.path().to_owned()];
        assert_eq!(include_folders(&homes, 12), [&*twelve, &thirteen, &cccl]);
        assert_eq!(include_folders(&homes, 13), [&*thirteen, &cccl, &twelve]);
    }
}
