//! `Events`: what Rust has to tell Java without waiting for it. One Java daemon thread takes them in order.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};

use crossbeam_channel::{Receiver, Sender};

use super::bridge::code;
use super::env::{Object, Primitive};
use crate::error::Result;
use crate::stream::Completion;

pub(super) enum Event {
    Stop,
    GateChanged,
    Collect,
    /// Wakes the waiter that Java registered under this id.
    Wake(u64),
    /// Completes the future that Java registered under this id.
    Done(u64, Result<()>),
    Log(log::Level, String),
    /// A checkpoint has been committed: the fields of its result, between zero characters.
    Checkpointed(String),
    /// A scope has moved: where from and to, its bytes and nanoseconds, and its name, between zero characters.
    Moved(String),
}

static QUEUE: LazyLock<(Sender<Event>, Receiver<Event>)> = LazyLock::new(crossbeam_channel::unbounded);

pub(super) fn post(event: Event) {
    let _ = QUEUE.0.send(event);
}

/// Completes a Java future with some device work.
pub(super) fn complete(future: u64, completion: Completion) {
    completion.then(move |result| post(Event::Done(future, result)));
}

thread_local! {
    /// Set during [`catching_wake`]: `Some(0)` at first, and then the id of the first waiter that was woken.
    static HANDED_BACK: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Runs `call`, and returns the id of a waiter that it woke, or 0. That saves a trip through the queue.
#[inline]
pub(super) fn catching_wake<T>(call: impl FnOnce() -> T) -> (T, u64) {
    HANDED_BACK.with(|slot| {
        slot.set(Some(0));
        (call(), slot.take().unwrap_or(0))
    })
}

pub(super) fn waker(waiter: u64) -> Waker {
    struct Waiter(u64);
    impl Wake for Waiter {
        fn wake(self: Arc<Self>) {
            match HANDED_BACK.get() {
                Some(0) => HANDED_BACK.set(Some(self.0)),
                _ => post(Event::Wake(self.0)),
            }
        }
    }
    Arc::new(Waiter(waiter)).into()
}

pub(super) fn forward_logs() {
    struct ToJava;
    impl log::Log for ToJava {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.level() <= log::Level::Warn || metadata.target().starts_with("ctxpool")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                post(Event::Log(record.level(), record.args().to_string()));
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&ToJava).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}

natives! { Events;
    /// Waits for an event, puts its kind and two numbers in `fields`, and returns its text.
    plain fn next[env](fields: Object) -> Option<String> {
        let (numbers, text) = match QUEUE.1.recv().unwrap_or(Event::Stop) {
            Event::Stop => ([0, 0, 0], None),
            Event::GateChanged => ([1, 0, 0], None),
            Event::Collect => ([2, 0, 0], None),
            Event::Wake(id) => ([3, id as i64, 0], None),
            Event::Done(id, Ok(())) => ([4, id as i64, 0], None),
            Event::Done(id, Err(error)) => ([4, id as i64, code(&error).into()], Some(error.to_string())),
            Event::Checkpointed(fields) => ([6, 0, 0], Some(fields)),
            Event::Moved(fields) => ([7, 0, 0], Some(fields)),
            Event::Log(level, message) => ([5, level as i64, 0], Some(message)),
        };
        i64::set_region(env, fields, 0, &numbers);
        env.check().map(|()| text)
    }

    plain fn postStop() {
        post(Event::Stop);
        Ok(())
    }
}
