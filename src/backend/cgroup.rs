//! The limits that control groups, of version 1 or 2, put on this process's memory.
//!
//! A group's limit covers all the groups below it. Slurm and systemd set it above the process's own group, so
//! every group up to the root counts.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Version 1 spells "no limit" as a number just under 2⁶³.
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
enum CgroupVersion {
    One,
    Two,
}

/// Where a hierarchy that accounts for memory can be read.
#[derive(PartialEq)]
struct Mount {
    version: CgroupVersion,
    /// The group that `folder` shows. A container may see only its own part of the hierarchy.
    root: PathBuf,
    folder: PathBuf,
}

/// One group's limit.
#[derive(Debug, PartialEq)]
pub(crate) struct Limit {
    pub bytes: u64,
    /// What the group has that the kernel cannot drop to make room, unlike cached files.
    used: u64,
}

impl Limit {
    pub fn room(&self) -> u64 {
        self.bytes.saturating_sub(self.used)
    }
}

/// Every limit that holds for this process now.
pub(crate) fn limits() -> Vec<Limit> {
    static MOUNTS: OnceLock<Vec<Mount>> = OnceLock::new();
    let read = |file| read_to_string(file).unwrap_or_default();
    let mounts = MOUNTS.get_or_init(|| mounts(&read("/proc/self/mountinfo"), Path::new("/sys/fs/cgroup")));
    limits_of(&read("/proc/self/cgroup"), mounts)
}

/// Those that `mountinfo` lists, and those that are usually under `usual`, in case it hides them.
fn mounts(mountinfo: &str, usual: &Path) -> Vec<Mount> {
    let parse = |line: &str| {
        let (mount, system) = line.split_once(" - ")?;
        let version = match system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => CgroupVersion::Two,
            ["cgroup", _, options] if names_memory(options) => CgroupVersion::One,
            _ => return None,
        };
        let mut paths =
            mount.split(' ').skip(3).map(|path| path.replace(r"\040", " ").replace(r"\134", r"\"));
        Some(Mount { version, root: paths.next()?.into(), folder: paths.next()?.into() })
    };
    let mut mounts: Vec<_> = mountinfo.lines().filter_map(parse).collect();
    for (version, folder) in
        [(CgroupVersion::Two, usual.to_owned()), (CgroupVersion::One, usual.join("memory"))]
    {
        let mount = Mount { version, root: "/".into(), folder };
        if !mounts.contains(&mount) {
            mounts.push(mount);
        }
    }
    mounts
}

fn names_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// `membership` has lines of a hierarchy's number, its controllers and the process's group in it.
fn limits_of(membership: &str, mounts: &[Mount]) -> Vec<Limit> {
    let mut limits = Vec::new();
    for (controllers, group) in membership.lines().filter_map(|it| it.split_once(':')?.1.split_once(':')) {
        let version = match controllers {
            "" => CgroupVersion::Two,
            _ if names_memory(controllers) => CgroupVersion::One,
            _ => continue,
        };
        for mount in mounts.iter().filter(|mount| mount.version == version) {
            let Ok(own) = Path::new(group).strip_prefix(&mount.root) else { continue };
            let groups = own.ancestors().map(|group| mount.folder.join(group)).filter(|it| it.is_dir());
            limits.extend(groups.enumerate().filter_map(|(at, folder)| limit_in(&folder, version, at == 0)));
        }
    }
    limits
}

fn limit_in(folder: &Path, version: CgroupVersion, is_innermost: bool) -> Option<Limit> {
    let (file, unevictable) = match version {
        CgroupVersion::One => ("memory.limit_in_bytes", ["total_rss", "total_shmem"]),
        CgroupVersion::Two => ("memory.max", ["anon", "shmem"]),
    };
    // Version 2 spells "no limit" as a word.
    let own: u64 = read_to_string(folder.join(file)).ok()?.trim().parse().ok()?;
    // Statistics are summed over all the groups below, which near the root is slow.
    if own >= UNLIMITED && !is_innermost {
        return None;
    }
    let statistics = read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let statistic = |name: &str| {
        statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok())
    };
    // Version 1 also tells the limit of groups that are above the mount, and so out of sight.
    let bytes = statistic("hierarchical_memory_limit").map_or(own, |inherited| inherited.min(own));
    (bytes < UNLIMITED).then(|| Limit { bytes, used: unevictable.into_iter().filter_map(statistic).sum() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_LIMIT: &str = "9223372036854771712";

    /// The least room, given these files under the usual folder. `@` in `mountinfo` stands for that folder.
    fn room(membership: &str, mountinfo: &str, files: &[(&str, &str)]) -> Option<u64> {
        let usual = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = usual.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, format!("{text}\n")).unwrap();
        }
        let mounts = mounts(&mountinfo.replace('@', usual.path().to_str().unwrap()), usual.path());
        limits_of(membership, &mounts).iter().map(Limit::room).min()
    }

    #[test]
    fn a_containers_limit_is_found_in_both_versions_and_cached_files_do_not_count() {
        let two = [("memory.max", "1000"), ("memory.stat", "anon_thp 7\nanon 100\nfile 800\nshmem 50")];
        assert_eq!(room("0::/", "", &two), Some(850));
        let one = [
            ("memory/memory.limit_in_bytes", "1000"),
            ("memory/memory.stat", "rss 1\ntotal_cache 800\ntotal_rss_huge 7\ntotal_rss 100\ntotal_shmem 50"),
        ];
        assert_eq!(room("5:cpu:/other\n4:hugetlb,memory:/docker/abc\n0::/", "", &one), Some(850));
    }

    #[test]
    fn the_group_with_the_least_room_decides_though_its_limit_is_the_higher() {
        let files = [
            ("slurm/memory.max", "5000"),
            ("slurm/memory.stat", "anon 4700"),
            ("slurm/job/memory.max", "1000"),
            ("slurm/job/step/memory.max", "max"),
            ("other/memory.max", "1"),
        ];
        assert_eq!(room("0::/slurm/job/step", "", &files), Some(300));
        assert_eq!(room("0::/slurm/job/step", "", &files[2..]), Some(1000));
    }

    #[test]
    fn a_hierarchy_is_read_where_it_is_mounted_and_from_the_group_that_it_shows() {
        let one = r"40 36 0:36 /docker/abc @/my\040memory rw shared:9 - cgroup cgroup rw,memory";
        let files = [("my memory/job/memory.limit_in_bytes", "700")];
        assert_eq!(room("4:memory:/docker/abc/job", one, &files), Some(700));
        let two = "46 36 0:42 / @/unified rw - cgroup2 cgroup2 rw";
        assert_eq!(room("0::/job", two, &[("unified/job/memory.max", "600")]), Some(600));
    }

    #[test]
    fn a_limit_above_the_mount_counts_and_no_limit_is_none() {
        let files = [
            ("memory/memory.limit_in_bytes", NO_LIMIT),
            ("memory/memory.stat", "hierarchical_memory_limit 900\ntotal_rss 100"),
        ];
        assert_eq!(room("4:memory:/pod/container", "", &files), Some(800));
        assert_eq!(room("4:memory:/", "", &files[..1]), None);
        assert_eq!(room("0::/", "", &[("memory.max", "max")]), None);
    }
}
