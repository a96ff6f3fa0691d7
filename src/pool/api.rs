//! A pool as Rust programs use it.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{AcquireOptions, Attempt, Context, Lease, Owner, PoolInner, PoolStats, Request, Ticket, Token};
use crate::error::{Result, err};
use crate::gate::{Caller, fresh_id};

/// A pool of contexts on all of a runtime's devices. Dropping it closes it.
pub struct Pool {
    inner: Arc<PoolInner>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Pool {
    pub(super) fn new(inner: Arc<PoolInner>) -> Pool {
        Pool { inner }
    }

    pub(crate) fn inner(&self) -> &Arc<PoolInner> {
        &self.inner
    }

    /// A lease on the owner's device, waiting up to the pool's timeout.
    pub fn acquire(&self, owner: &Owner) -> Result<Lease> {
        self.acquire_with(owner, &AcquireOptions::default())
    }

    /// A lease, with a device, timeout, reservation or scope of its own.
    pub fn acquire_with(&self, owner: &Owner, options: &AcquireOptions) -> Result<Lease> {
        let token = self.wait(self.request(owner, options), options.timeout)?;
        Ok(Lease::new(self.inner.clone(), token))
    }

    /// A lease, if one can be had without waiting or jumping the queue.
    pub fn try_acquire(&self, owner: &Owner, options: &AcquireOptions) -> Result<Option<Lease>> {
        let token = self.inner.try_now(self.request(owner, options))?;
        Ok(token.map(|token| Lease::new(self.inner.clone(), token)))
    }

    /// Joins the queue now, as a fresh owner. Dropping the future leaves it.
    pub fn acquire_async(&self, options: &AcquireOptions) -> Acquire {
        let (inner, owner) = (self.inner.clone(), fresh_id());
        let device = options.chosen_device().unwrap_or_else(|| inner.choose_device(owner));
        let sponsor = if options.sponsor == 0 { Caller::current().id } else { options.sponsor };
        let request = Request { sponsor, ..Request::lease(owner, 0, device).with(options) };
        let attempt = inner.begin(
            request,
            options.timeout.unwrap_or(inner.options.wait_limit()),
            Waker::noop().clone(),
        );
        Acquire { inner, attempt: Some(attempt) }
    }

    /// The context bound to the owner on its device. It stays bound until [`Pool::release_current`], or
    /// until the owner is dropped, which for [`Owner::this_thread`] is when the thread ends.
    pub fn current(&self, owner: &Owner) -> Result<Context> {
        self.current_on(owner, owner.device_in(&self.inner))
    }

    /// The context bound to the owner on a device.
    pub fn current_on(&self, owner: &Owner, device: usize) -> Result<Context> {
        let token = match owner.binding(&self.inner, device) {
            Some(token) => token,
            None => {
                let request =
                    Request { bound: true, ..self.request(owner, &AcquireOptions::new().device(device)) };
                self.wait(request, None).inspect(|&token| owner.bind(&self.inner, token))?
            }
        };
        Ok(Context::new(self.inner.clone(), token))
    }

    /// Gives back the contexts bound to the owner.
    pub fn release_current(&self, owner: &Owner) {
        owner.unbind(&self.inner);
    }

    /// Makes `device` the one that the owner gets when it names none.
    pub fn pin(&self, owner: &Owner, device: usize) -> Result<()> {
        self.inner.check_usable(device)?;
        owner.pin(&self.inner, device);
        Ok(())
    }

    /// The figures, over all devices.
    pub fn stats(&self) -> PoolStats {
        self.inner.stats(None)
    }

    /// The figures, holders and waiters, for people to read.
    pub fn dump(&self) -> String {
        self.inner.dump()
    }

    /// Fails the waiters and ends the bindings. Open leases work until they are dropped.
    pub fn close(&self) {
        self.inner.close();
    }

    fn request(&self, owner: &Owner, options: &AcquireOptions) -> Request {
        let device = options.chosen_device().unwrap_or_else(|| owner.device_in(&self.inner));
        Request {
            name: owner.name(),
            ..Request::lease(owner.id(), Caller::current().id, device).with(options)
        }
    }

    fn wait(&self, mut request: Request, timeout: Option<Duration>) -> Result<Token> {
        if let Some(token) = self.inner.try_quick(&mut request) {
            return Ok(token);
        }
        let (started, timeout) = (Instant::now(), timeout.unwrap_or(self.inner.options.wait_limit()));
        let ticket =
            match self.inner.begin(request, timeout, Arc::new(Unpark(std::thread::current())).into())? {
                Attempt::Granted(token) => return Ok(token),
                Attempt::Queued(ticket) => ticket,
            };
        while let Some(left) = timeout.checked_sub(started.elapsed()) {
            std::thread::park_timeout(left);
            if let Some(answer) = self.inner.poll(ticket, None) {
                return answer;
            }
        }
        self.inner.give_up(ticket)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}

/// The future of [`Pool::acquire_async`]. It works with any executor.
#[must_use = "dropping it gives up its place in the queue"]
pub struct Acquire {
    inner: Arc<PoolInner>,
    attempt: Option<Result<Attempt>>,
}

impl Acquire {
    fn ticket(&self) -> Option<Ticket> {
        if let Some(Ok(Attempt::Queued(ticket))) = self.attempt { Some(ticket) } else { None }
    }
}

impl Future for Acquire {
    type Output = Result<Lease>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<Lease>> {
        if let Some(ticket) = self.ticket() {
            let Some(answer) = self.inner.poll(ticket, Some(context.waker())) else { return Poll::Pending };
            self.attempt = Some(answer.map(Attempt::Granted));
        }
        Poll::Ready(match self.attempt.take() {
            Some(Ok(Attempt::Granted(token))) => Ok(Lease::new(self.inner.clone(), token)),
            Some(Err(error)) => Err(error),
            _ => Err(err!(InvalidState, "this future has already given its lease")),
        })
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        match self.attempt {
            Some(Ok(Attempt::Granted(token))) => drop(self.inner.release(token)),
            Some(Ok(Attempt::Queued(ticket))) => self.inner.cancel(ticket),
            _ => {}
        }
    }
}

impl fmt::Debug for Acquire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").field("queued", &self.ticket().is_some()).finish()
    }
}
