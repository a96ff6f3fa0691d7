//! The runtime's one standing thread, which does what nobody asks for: timeouts, trimming and sweeping.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::Core;
use crate::error::{Result, err};

const TICK: Duration = Duration::from_millis(25);

enum Message {
    Poisoned,
    Stop,
}

pub(super) struct Upkeep {
    signals: Sender<Message>,
    thread: JoinHandle<()>,
}

impl Upkeep {
    pub fn start(core: &Arc<Core>) -> Result<Upkeep> {
        let (signals, inbox) = crossbeam_channel::unbounded();
        let on_poison = signals.clone();
        core.gate.poison().listen(move || drop(on_poison.send(Message::Poisoned)));
        let core = core.clone();
        let run = move || {
            loop {
                match inbox.recv_timeout(TICK) {
                    Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                    Ok(Message::Poisoned) => core.gate.wake(),
                    Err(RecvTimeoutError::Timeout) => core.tick(),
                }
            }
        };
        let thread = std::thread::Builder::new().name("ctxpool-upkeep".into()).spawn(run);
        Ok(Upkeep {
            signals,
            thread: thread.map_err(|cause| err!(Driver, "cannot start a thread: {cause}"))?,
        })
    }

    pub fn stop(self) {
        let _ = self.signals.send(Message::Stop);
        // A waker that this thread calls may be what drops the runtime.
        if self.thread.thread().id() != std::thread::current().id() {
            let _ = self.thread.join();
        }
    }
}

impl Core {
    fn tick(&self) {
        self.pools.tick();
        self.tick_coordinator();
        self.pager.tick();
        self.memory.sweep();
    }
}
