//! `NativePool`: pools, and waiting for their contexts. A lease or binding is a pool's handle and a token.

use std::sync::Arc;
use std::time::Duration;

use super::convert::{Input, count, device_index};
use super::env::Object;
use super::events::{catching_wake, waker};
use super::handles::{Registry, input_by_handle};
use super::runtime::{Hosted, SCOPES};
use crate::backend::StreamPriority;
use crate::error::Result;
use crate::gate::Caller;
use crate::pool::{
    AcquireOptions, Affinity, Attempt, Context, Pool, PoolInner, PoolOptions, Request, Ticket, Token,
};
use crate::runtime::Scope;

static POOLS: Registry<Pool> = Registry::new("the pool");

input_by_handle!(Arc<Pool>, POOLS);

/// The context behind a pool's handle and a token.
pub(super) fn context(pool: u64, token: u64) -> Result<Context> {
    POOLS.with(pool, |pool| Ok(Context::new(pool.inner().clone(), Token(token))))
}

#[inline]
fn with<T>(pool: u64, call: impl FnOnce(&PoolInner) -> Result<T>) -> Result<T> {
    POOLS.with(pool, |pool| call(pool.inner()))
}

/// How `begin` is asked.
const BOUND: i32 = 1;
const ASYNC: i32 = 2;
const TRY: i32 = 3;

natives! { NativePool;
    /// `affinity` is a device to pin to, or -1 for round robin, or -2 for least loaded.
    plain fn create(
        hosted: Arc<Hosted>,
        name: String,
        basic: bool,
        size: i32,
        max_size: i32,
        growth: i32,
        timeout: Option<Duration>,
        idle_timeout: Option<Duration>,
        affinity: i32,
        high_priority: bool,
        overtaking: u64,
        ageing: Option<Duration>,
    ) -> u64 {
        let [size, max_size, growth] =
            [count("a pool's size", size)?, count("a pool's maximum", max_size)?, count("a pool's growth", growth)?].map(|n| n as usize);
        let options = if basic { PoolOptions::basic(max_size) } else { PoolOptions::limited(size, max_size) };
        let affinity = match affinity {
            -1 => Affinity::RoundRobin,
            -2 => Affinity::LeastLoaded,
            device => Affinity::Pinned(device_index(device)?),
        };
        let priority = if high_priority { StreamPriority::High } else { StreamPriority::Normal };
        let options = options.name(name).growth(growth).or_timeouts(timeout, idle_timeout).affinity(affinity).priority(priority);
        let options = ageing.into_iter().fold(options.overtaking(Duration::from_nanos(overtaking)), PoolOptions::ageing);
        Ok(POOLS.insert(hosted.runtime.pool(options)?))
    }

    plain fn timeoutNanos(pool: Arc<Pool>) -> i64 {
        Ok(pool.inner().options.wait_limit().as_nanos().try_into().unwrap_or(i64::MAX))
    }

    plain fn chooseDevice(pool: u64, owner: u64) -> i32 {
        with(pool, |inner| Ok(inner.choose_device(owner) as i32))
    }

    /// A thread's plain lease if it needs no waiting, or else 0.
    plain fn quick(pool: u64, thread: u64, device: i32) -> u64 {
        with(pool, |inner| Ok(inner.try_quick(&mut Request::lease(thread, thread, device as usize)).map_or(0, |token| token.0)))
    }

    /// The same, naming a scope.
    plain fn quickIn(pool: u64, thread: u64, device: i32, scope: u64) -> u64 {
        let Some(scopes) = SCOPES.with(scope, |scope| (!scope.is_closed()).then(|| scope.set().clone()))? else { return Ok(0) };
        let mut request = Request { scopes: Some(scopes), ..Request::lease(thread, thread, device as usize) };
        with(pool, |inner| Ok(inner.try_quick(&mut request).map_or(0, |token| token.0)))
    }

    /// A token, or a ticket negated, or 0 if trying failed. `waiter` is woken when the ticket has an answer.
    gated fn begin[env](pool: Arc<Pool>, owner: u64, device: i32, how: i32, scopes: Object, reserve: i64, priority: i32, timeout: u64, waiter: u64) -> i64 {
        let mut options = AcquireOptions::new().reserve_bytes(count("a reservation", reserve)?).priority(priority);
        if !scopes.is_null() {
            let handles = Vec::<i64>::from_java(env, scopes)?.into_iter();
            let scopes: Vec<Scope> = handles.map(|handle| SCOPES.get(handle as u64)).collect::<Result<_>>()?;
            // The pool knows whether a closed evictable scope still takes this caller's leases.
            scopes.iter().filter(|scope| !scope.is_evictable()).try_for_each(Scope::check_open)?;
            options = options.scopes(&scopes.iter().collect::<Vec<_>>());
        }
        let me = Caller::current().id;
        let request = Request::lease(owner, if how == ASYNC { 0 } else { me }, device_index(device)?).with(&options);
        let request = Request { bound: how == BOUND, sponsor: me, ..request };
        if how == TRY {
            return Ok(pool.inner().try_now(request)?.map_or(0, |token| token.0 as i64));
        }
        Ok(match pool.inner().begin(request, Duration::from_nanos(timeout), waker(waiter))? {
            Attempt::Granted(token) => token.0 as i64,
            Attempt::Queued(ticket) => -(ticket.0 as i64),
        })
    }

    /// The ticket's token, or 0 if it must go on waiting.
    plain fn poll(pool: Arc<Pool>, ticket: u64) -> u64 {
        Ok(pool.inner().poll(Ticket(ticket), None).transpose()?.map_or(0, |token| token.0))
    }

    plain fn giveUp(pool: Arc<Pool>, ticket: u64) -> u64 {
        Ok(pool.inner().give_up(Ticket(ticket))?.0)
    }

    plain fn cancel(pool: u64, ticket: u64) {
        POOLS.get(pool).iter().for_each(|pool| pool.inner().cancel(Ticket(ticket)));
        Ok(())
    }

    plain fn tear(pool: u64, token: u64) {
        POOLS.get(pool).iter().for_each(|pool| pool.inner().tear(Token(token)));
        Ok(())
    }

    /// -1 if the token had been released already. Otherwise a waiter for the caller to wake, or 0.
    plain fn release(pool: u64, token: u64) -> i64 {
        let released = with(pool, |inner| Ok(catching_wake(|| inner.release(Token(token)))));
        Ok(if let Ok((true, waiter)) = released { waiter as i64 } else { -1 })
    }

    /// Takes back a dead thread's binding, or a lease that `leaked`. False if it had been released already.
    plain fn reclaim(pool: u64, token: u64, leaked: bool) -> bool {
        let Ok(pool) = POOLS.get(pool) else { return Ok(false) };
        let reclaimed = pool.inner().reclaim(Token(token));
        if reclaimed && leaked {
            pool.inner().found_leak();
        }
        Ok(reclaimed)
    }

    plain fn stats(pool: Arc<Pool>) -> Vec<i64> {
        let stats = pool.stats();
        let counts = [stats.total, stats.active, stats.idle, stats.waiting].map(|count| count as u64);
        Ok(counts.into_iter().chain([stats.acquired, stats.reclaimed, stats.timeouts]).map(|n| n as i64).collect())
    }

    plain fn dump(pool: Arc<Pool>) -> String {
        Ok(pool.dump())
    }

    plain fn close(pool: Arc<Pool>) {
        pool.close();
        Ok(())
    }

    plain fn forget(pool: u64) {
        POOLS.remove(pool);
        Ok(())
    }
}
