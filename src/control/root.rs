//! The folder that clients' checkpoint directories must lie under.

use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use tonic::Status;

use crate::error::{Result, ensure, err};
use crate::store::local_path::check_is_local;
use crate::store::url::Url;

/// Absolute and free of links, or a URL in its one spelling.
pub(super) struct Root(PathBuf);

impl Root {
    pub fn open(path: &Path) -> Result<Root> {
        ensure!(!path.as_os_str().is_empty(), InvalidArgument, "the control server's root is an empty path");
        if let Some(url) = Url::parse(path)? {
            return Ok(Root(url.to_path()));
        }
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
        let mut walked = Ok(());
        if matches!(Url::parse(&self.0), Ok(Some(_))) {
            let whole = match directory {
                "." => self.0.clone(),
                _ if directory.contains("://") => directory.into(),
                _ => self.0.join(directory.strip_prefix("./").unwrap_or(directory)),
            };
            let url = Url::parse(&whole).map_err(|error| Status::invalid_argument(error.to_string()))?;
            path = url.map(|url| url.to_path()).unwrap_or_default();
        } else {
            walked = Path::new(directory).components().try_for_each(|part| step(&mut path, part));
        }
        // First, so that a client learns nothing of what is outside.
        if !path.starts_with(&self.0) {
            // A URL may hold a password or a signature.
            let what = if directory.contains("://") { "that URL".into() } else { format!("{directory:?}") };
            return Err(Status::permission_denied(format!("{what} is not under the root, {root}")));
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
    fn a_root_in_a_bucket_confines_too() {
        let root = Root::open(Path::new("s3a://b/jobs/")).unwrap();
        for (given, found) in [(".", ""), ("./a//b/", "/a/b"), ("S3://b/jobs/a", "/a")] {
            assert_eq!(root.resolve(given).unwrap().to_str().unwrap(), format!("s3://b/jobs{found}"));
        }
        for given in [
            "..",
            "a/../../x",
            "/tmp",
            "s3://b/jobs-2",
            "s3://c/jobs",
            "gs://b/jobs",
            "s3://b/jobs/../x",
            "file:///b/jobs",
        ] {
            root.resolve(given).expect_err(given);
        }
    }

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
