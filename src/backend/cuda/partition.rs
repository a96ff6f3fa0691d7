//! Splits a card's multiprocessors into green contexts.
//!
//! A partition is used only through its streams. The primary context stays the current one, because a
//! green context may be current on just one thread at a time, and memory, events, modules and library
//! handles of the primary context all serve those streams.

use std::ptr::null_mut;

use super::api::{self, Api, CUdevice, sys};
use super::bound::Bound;
use crate::error::{Error, Result, ensure, err};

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

/// Finds disjoint resources for each share. Shares that the card cannot give are `InvalidArgument`.
pub(super) fn split(api: &Api, card: CUdevice, shares: &[u32]) -> Result<Vec<Resources>> {
    // SAFETY: all zeros is the resource of the invalid kind.
    let blank: sys::CUdevResource = unsafe { std::mem::zeroed() };
    let mut all = blank;
    let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: this only writes the resource.
    api.check(unsafe { api.cuDeviceGetDevResource(card, &mut all, kind) })?;
    let total = units(&all);
    let asked: u64 = shares.iter().copied().map(u64::from).sum();
    ensure!(
        asked <= total.into(),
        InvalidArgument,
        "the partitions {shares:?} add up to {asked} multiprocessors, but the GPU has {total}"
    );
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
    Err(unsplittable(shares, total))
}

fn unsplittable(shares: &[u32], total: u32) -> Error {
    err!(
        InvalidArgument,
        "the driver cannot split {total} multiprocessors into {shares:?}. Use multiples of 8 (of 2 before \
         compute capability 9.0); one partition may instead take all that the others leave"
    )
}

/// Makes a green context for each share, and adds it to `greens` even if a later one fails.
pub(super) fn create(
    cu: &Bound,
    card: CUdevice,
    shares: &[u32],
    greens: &mut Vec<sys::CUgreenCtx>,
) -> Result<()> {
    for mut resources in split(cu, card, shares)? {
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
    fn a_partial_split_is_made_of_equal_groups() {
        assert_eq!(cuts(&[16, 48], 132), [Split { group_size: 16, groups: 4, remainder: None }]);
    }
}
