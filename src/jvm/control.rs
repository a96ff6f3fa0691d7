//! `NativeControl`: health and the control server.

use std::sync::Arc;

use super::runtime::Hosted;
use crate::checkpoint::SuspendLevel;
use crate::runtime::DeviceState;

natives! { NativeControl;
    /// The version and the suspend level, each library's number and reason, the lines of the checkpoint problems, then
    /// each device's state and problem. A value that is absent is an empty string.
    plain fn health(hosted: Arc<Hosted>) -> Vec<String> {
        let health = hosted.runtime.health();
        let suspended = match health.suspended {
            None => "",
            Some(SuspendLevel::Memory) => "MEMORY",
            Some(SuspendLevel::Full) => "FULL",
        };
        let mut fields = vec![health.version.to_owned(), suspended.to_owned()];
        for library in health.libraries() {
            fields.extend([library.number.to_string(), library.reason.clone().unwrap_or_default()]);
        }
        fields.push(health.checkpoint_problems.join("\n"));
        for device in health.devices {
            let state = match device.state {
                DeviceState::Unopened => "UNOPENED",
                DeviceState::Ready => "READY",
                DeviceState::Suspended => "SUSPENDED",
                DeviceState::Poisoned => "POISONED",
            };
            fields.extend([state.to_owned(), device.problem.unwrap_or_default()]);
        }
        Ok(fields)
    }
}

#[cfg(feature = "grpc")]
mod server {
    use super::{Arc, Hosted};
    use crate::control::ControlServer;
    use crate::jvm::handles::Registry;

    static SERVERS: Registry<ControlServer> = Registry::new("the control server");

    natives! { NativeControl;
        plain fn serve(hosted: Arc<Hosted>, address: String, root: String) -> u64 {
            Ok(SERVERS.insert(hosted.runtime.serve(&address, root)?))
        }

        plain fn address(handle: u64) -> String {
            Ok(SERVERS.get(handle)?.address().to_owned())
        }

        plain fn close(handle: u64) {
            if let Ok(server) = SERVERS.get(handle) {
                server.close();
                SERVERS.remove(handle);
            }
            Ok(())
        }
    }
}

#[cfg(not(feature = "grpc"))]
natives! { NativeControl;
    plain fn serve(_hosted: Arc<Hosted>, _address: String, _root: String) -> u64 {
        Err(crate::error::err!(Unsupported, "this build of the native library lacks the feature grpc"))
    }
}
