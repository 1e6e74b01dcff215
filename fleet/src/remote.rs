//! One fleet's names, and a link to its server.

use std::time::Duration;

use futures_util::future::join_all;
use redis::Cmd;

use crate::{
    FleetError,
    link::{Link, SETUP_TIMEOUT},
    member::Call,
    names::FleetNames,
    runtime,
    script::EXCHANGE,
    settings::Settings,
    wire::{Reply, Request, Revised},
};

/// The longest that a process which is ending waits for the server.
pub(crate) const HAND_IN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Remote {
    pub(crate) link: Link,
    pub(crate) names: FleetNames,
}

impl Remote {
    pub(crate) async fn call(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> Result<Reply, FleetError> {
        self.call_at(&self.names, request, timeout).await
    }

    /// For the fleet itself, or for one key of its pool.
    pub(crate) async fn call_at(
        &self,
        names: &FleetNames,
        request: &Request,
        timeout: Duration,
    ) -> Result<Reply, FleetError> {
        let arguments = |command: &mut Cmd| request.write(names, command);
        let reply = self.link.call(&EXCHANGE, arguments, timeout).await?;
        request.read(names, &reply)
    }

    /// Makes a call that is answered with the fleet's settings.
    pub(crate) async fn steer(&self, request: &Request) -> Result<Revised, FleetError> {
        match self.call(request, SETUP_TIMEOUT).await? {
            Reply::Settings(revised) => Ok(revised),
            other => Err(FleetError::unreadable(other)),
        }
    }

    /// Applies `set` to the settings of `request`, and returns those that the fleet then has. It is a
    /// compare-and-swap loop, so that changes of different settings at once are all kept.
    pub(crate) async fn change(
        &self,
        mut request: Request,
        set: impl Fn(&mut Settings) -> Result<(), FleetError>,
    ) -> Result<Revised, FleetError> {
        loop {
            set(&mut request.settings)?;
            let current = self.steer(&request).await?;
            if current.settings == request.settings {
                return Ok(current);
            }
            (request.settings, request.revision) = (current.settings, current.revision);
        }
    }

    /// Sends the last requests of a member and of its keys, and blocks. The runtime of our own link may
    /// have stopped.
    pub(crate) fn hand_in(&self, own: Option<Request>, of_keys: Vec<Call>) {
        let own = own.map(|request| (self.names.clone(), request));
        let of_keys = of_keys.into_iter().map(|call| (call.names, call.request));
        let requests = Vec::from_iter(own.into_iter().chain(of_keys));
        if requests.is_empty() {
            return;
        }
        let (link, names) = (self.link.apart(), self.names.clone());
        let calling = async move {
            let remote = Self { link, names };
            let calls = requests.iter();
            let calls = calls.map(|(names, it)| remote.call_at(names, it, HAND_IN_TIMEOUT));
            let mut replies = join_all(calls).await.into_iter();
            replies.try_for_each(|reply| reply.map(drop))
        };
        let reply = runtime::wait_apart(HAND_IN_TIMEOUT, calling);
        if let Err(error) = reply.unwrap_or_else(|| Err(FleetError::timed_out(HAND_IN_TIMEOUT))) {
            let key = self.names.hash();
            log::warn!("a member of {key} could not hand in its costs and slots: {error}");
        }
    }
}
