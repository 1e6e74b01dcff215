//! One fleet's keys, and a link to their server.

use std::time::Duration;

use redis::Cmd;

use crate::{
    FleetError,
    keys::FleetKeys,
    link::{Link, SETUP_TIMEOUT},
    runtime,
    script::EXCHANGE,
    wire::{Reply, Request, Revised},
};

/// The longest that a process which is ending waits for the server.
pub(crate) const HAND_IN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Remote {
    pub(crate) link: Link,
    pub(crate) keys: FleetKeys,
}

impl Remote {
    pub(crate) async fn call(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> Result<Reply, FleetError> {
        let arguments = |command: &mut Cmd| request.write(&self.keys, command);
        let reply = self.link.call(&EXCHANGE, arguments, timeout).await?;
        request.read(&self.keys, &reply)
    }

    /// Makes a call that is answered with the fleet's settings.
    pub(crate) async fn steer(&self, request: &Request) -> Result<Revised, FleetError> {
        match self.call(request, SETUP_TIMEOUT).await? {
            Reply::Settings(revised) => Ok(revised),
            other => Err(FleetError::unreadable(other)),
        }
    }

    /// Sends a member's last request, and blocks. The runtime of our own link may have stopped.
    pub(crate) fn hand_in(&self, request: Request) {
        let (link, keys) = (self.link.apart(), self.keys.clone());
        let calling = async move { Self { link, keys }.call(&request, HAND_IN_TIMEOUT).await };
        let reply = runtime::wait_apart(HAND_IN_TIMEOUT, calling);
        if let Err(error) = reply.unwrap_or_else(|| Err(FleetError::timed_out(HAND_IN_TIMEOUT))) {
            let key = self.keys.hash();
            log::warn!("a member of {key} could not hand in its costs and slots: {error}");
        }
    }
}
