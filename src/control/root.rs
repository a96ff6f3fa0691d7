//! The folder that clients' checkpoint directories must lie under.

use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use tonic::Status;

use crate::error::{Result, ensure, err};
use crate::store::typed::check_is_local;

/// Absolute, and free of links.
pub(super) struct Root(PathBuf);

impl Root {
    pub fn open(path: &Path) -> Result<Root> {
        ensure!(!path.as_os_str().is_empty(), InvalidArgument, "the control server's root is an empty path");
        check_is_local(path)?;
        let real = std::fs::create_dir_all(path).and_then(|()| path.canonicalize());
        real.map(Root).map_err(|cause| {
            err!(InvalidArgument, "{} cannot be the control server's root folder: {cause}", path.display())
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where a client's directory really is. It need not exist.
    pub fn resolve(&self, directory: &str) -> Result<PathBuf, Status> {
        let root = self.0.display();
        if directory.is_empty() || directory.contains('\0') {
            let message =
                format!("{directory:?} is not a path; name a directory under {root}, or . for that");
            return Err(Status::invalid_argument(message));
        }
        let mut path = self.0.clone();
        let walked = Path::new(directory).components().try_for_each(|part| step(&mut path, part));
        // First, so that a client learns nothing of what is outside.
        if !path.starts_with(&self.0) {
            return Err(Status::permission_denied(format!("{directory:?} is not under the root, {root}")));
        }
        walked.map(|()| path).map_err(|cause| {
            Status::invalid_argument(format!("cannot follow {directory:?} from {root}: {cause}"))
        })
    }
}

/// Keeps `path` free of links, so that `..` means what it does to the kernel.
fn step(path: &mut PathBuf, part: Component<'_>) -> io::Result<()> {
    if part == Component::ParentDir {
        path.pop();
    } else if part != Component::CurDir {
        path.push(part);
        match path.symlink_metadata() {
            // A link to nothing is an error, since making the directory would follow it.
            Ok(found) if found.is_symlink() => *path = path.canonicalize()?,
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tonic::Code;

    use super::*;

    #[test]
    fn a_directory_must_lie_under_the_root_once_links_and_dots_are_resolved() {
        let temporary = tempfile::tempdir().unwrap();
        let base = temporary.path().canonicalize().unwrap();
        let root = Root::open(&base.join("root")).unwrap();
        for folder in ["root/real/deep", "root-sibling"] {
            std::fs::create_dir_all(base.join(folder)).unwrap();
        }
        for (link, target) in [
            ("alias", "root"),
            ("root/in", "real/deep"),
            ("root/out", "../root-sibling"),
            ("root/dangling", "../nowhere"),
            ("root/loop", "loop"),
        ] {
            symlink(target, base.join(link)).unwrap();
        }
        let absolute = |rest: &str| base.join(rest).to_str().unwrap().to_owned();

        for (given, real) in [
            (".", "root"),
            ("new/newer/", "root/new/newer"),
            ("in/../x", "root/real/x"),
            ("out/../root/x", "root/x"),
            (absolute("alias/x").as_str(), "root/x"),
        ] {
            assert_eq!(root.resolve(given).unwrap(), base.join(real), "{given}");
        }
        for given in ["..", "out", "out/x", "new/../out/x", "new/../../x", &absolute("root-sibling")] {
            assert_eq!(root.resolve(given).unwrap_err().code(), Code::PermissionDenied, "{given}");
        }
        for given in ["", "a\0b", "dangling", "dangling/x", "loop"] {
            assert_eq!(root.resolve(given).unwrap_err().code(), Code::InvalidArgument, "{given:?}");
        }
    }
}
