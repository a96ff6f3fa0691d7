//! Splits a card's multiprocessors into green contexts.
//!
//! A partition is used only through its streams. The primary context stays the current one, because a
//! green context may be current on just one thread at a time, and memory, events, modules and library
//! handles of the primary context all serve those streams.

use std::ptr::null_mut;

use super::api::{self, Api, CUdevice, sys};
use super::bound::Bound;
use crate::backend::DeviceInfo;
use crate::error::{Error, ErrorKind, Result, ensure, err};

type Resources = Vec<sys::CUdevResource>;

/// One way to ask the driver, which cuts equal groups and leaves a remainder.
#[derive(Debug, PartialEq)]
struct Split {
    group_size: u32,
    groups: u32,
    /// The partition that is the remainder, if any.
    remainder: Option<usize>,
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The cuts that would give these shares of `total`, best first.
fn cuts(shares: &[u32], total: u32) -> Vec<Split> {
    let cut = |remainder: Option<usize>| {
        let grouped = || (0..shares.len()).filter(|&at| Some(at) != remainder).map(|at| shares[at]);
        let group_size = grouped().fold(0, gcd);
        Split { group_size, groups: grouped().sum::<u32>() / group_size.max(1), remainder }
    };
    if shares.iter().sum::<u32>() == total {
        (0..shares.len()).rev().map(|at| cut(Some(at))).collect()
    } else {
        vec![cut(None)]
    }
}

fn units(resource: &sys::CUdevResource) -> u32 {
    // SAFETY: every resource here is of the multiprocessor kind.
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}

/// What every share should be a multiple of. On 8.x the driver cuts groups of any even size from 4 up, but
/// shares are made of equal groups, and 4 and 6 have none in common.
fn step(major: u32) -> u32 {
    match major {
        ..=7 => 2,
        8 => 4,
        _ => 8,
    }
}

/// Whether cuda.h's rules for the size of a group allow some cut.
fn is_within_rules(major: u32, shares: &[u32], total: u32) -> bool {
    let alignment = if major >= 9 { 8 } else { 2 };
    let allowed = |size: u32| size >= step(major) && size.is_multiple_of(alignment);
    cuts(shares, total).iter().any(|cut| cut.groups == 0 || allowed(cut.group_size))
}

/// Refuses shares that the card or its driver cannot give. Opens no context.
pub(super) fn check(api: &Api, card: CUdevice, info: &DeviceInfo, shares: &[u32]) -> Result<()> {
    // Green contexts came with 12.4, but streams on them with 12.5.
    ensure!(
        api.version >= 12_050,
        Unsupported,
        "partitions need NVIDIA driver 555 (CUDA 12.5) or later, and this one serves CUDA {}. Update it, or \
         open the runtime without partitions",
        api.release()
    );
    let (major, total) = (info.compute_capability.0, info.compute_units);
    check_sum(shares, total)?;
    match split(api, card, major, shares) {
        // A driver that wants a context for this gets one when the card opens, and has the last word then.
        Err(error) if error.kind() == ErrorKind::Driver => {
            if is_within_rules(major, shares, total) {
                Ok(())
            } else {
                Err(unsplittable(major, shares, total))
            }
        }
        outcome => outcome.map(drop),
    }
}

fn check_sum(shares: &[u32], total: u32) -> Result<()> {
    let asked: u64 = shares.iter().copied().map(u64::from).sum();
    ensure!(
        asked <= total.into(),
        InvalidArgument,
        "the partitions {shares:?} add up to {asked} multiprocessors, but the GPU has {total}"
    );
    Ok(())
}

/// Finds disjoint resources for each share. Shares that the card cannot give are `InvalidArgument`.
fn split(api: &Api, card: CUdevice, major: u32, shares: &[u32]) -> Result<Vec<Resources>> {
    // SAFETY: all zeros is the resource of the invalid kind.
    let blank: sys::CUdevResource = unsafe { std::mem::zeroed() };
    let mut all = blank;
    let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: this only writes the resource.
    api.check(unsafe { api.cuDeviceGetDevResource(card, &mut all, kind) })?;
    let total = units(&all);
    check_sum(shares, total)?;
    for cut in cuts(shares, total) {
        let (mut groups, mut made, mut rest) = (vec![blank; cut.groups as usize], cut.groups, all);
        if cut.groups > 0 {
            // SAFETY: `groups` has room for `made` resources.
            let status = unsafe {
                api.cuDevSmResourceSplitByCount(
                    groups.as_mut_ptr(),
                    &mut made,
                    &all,
                    &mut rest,
                    0,
                    cut.group_size,
                )
            };
            const INVALID_RESOURCE_CONFIGURATION: i32 = 915;
            if matches!(status.code, api::INVALID_VALUE | INVALID_RESOURCE_CONFIGURATION) {
                continue;
            }
            api.check(status)?;
        }
        if made == cut.groups
            && groups.iter().all(|group| units(group) == cut.group_size)
            && cut.remainder.is_none_or(|at| units(&rest) == shares[at])
        {
            let take = |(at, share): (usize, &u32)| match cut.remainder {
                Some(remainder) if remainder == at => vec![rest],
                _ => groups.drain(..(share / cut.group_size) as usize).collect(),
            };
            return Ok(shares.iter().enumerate().map(take).collect());
        }
    }
    Err(unsplittable(major, shares, total))
}

fn unsplittable(major: u32, shares: &[u32], total: u32) -> Error {
    let advice = if is_within_rules(major, shares, total) {
        "The GPU's layout leaves some out of every group. Ask for fewer, or let one partition take all that the \
         others leave"
            .into()
    } else {
        format!(
            "On compute capability {major}.x use multiples of {}; one partition may instead take all that the \
             others leave",
            step(major)
        )
    };
    err!(InvalidArgument, "the driver cannot split {total} multiprocessors into {shares:?}. {advice}")
}

/// Makes a green context for each share, and adds it to `greens` even if a later one fails.
pub(super) fn create(
    cu: &Bound,
    card: CUdevice,
    major: u32,
    shares: &[u32],
    greens: &mut Vec<sys::CUgreenCtx>,
) -> Result<()> {
    for mut resources in split(cu, card, major, shares)? {
        let (mut description, mut green) = (null_mut(), null_mut());
        let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
        // SAFETY: the resources come from one split of this card.
        unsafe {
            let count = resources.len() as u32;
            cu.check(cu.cuDevResourceGenerateDesc(&mut description, resources.as_mut_ptr(), count))?;
            cu.check(cu.cuGreenCtxCreate(&mut green, description, card, flags))?;
        }
        greens.push(green);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_partition_of_a_full_split_can_be_the_remainder() {
        let last = Split { group_size: 32, groups: 1, remainder: Some(1) };
        let first = Split { group_size: 100, groups: 1, remainder: Some(0) };
        assert_eq!(cuts(&[32, 100], 132), [last, first]);
    }

    #[test]
    fn the_rules_for_a_groups_size_follow_the_compute_capability() {
        let allowed = |shares: &[u32]| [7, 8, 9].map(|major| is_within_rules(major, shares, 108));
        assert_eq!(allowed(&[4, 6]), [true, false, false]);
        assert_eq!(allowed(&[6, 12]), [true, true, false]);
        assert_eq!(allowed(&[76, 32]), [true; 3]);
        assert_eq!(allowed(&[108]), [true; 3]);
        assert_eq!(allowed(&[3, 105]), [false; 3]);
    }

    #[test]
    fn a_partial_split_is_made_of_equal_groups() {
        assert_eq!(cuts(&[16, 48], 132), [Split { group_size: 16, groups: 4, remainder: None }]);
    }
}
