use std::time::Duration;

use crate::FleetError;

/// A member and its fleet, from [`Fleet::status`](super::Fleet::status), which has an example.
///
/// The fleet's figures are from the member's last call to the server. Slots are counted by weight.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether this member can reach the server.
    pub link: LinkState,
    /// The slots that this member may fill now. It is 0 without a lease.
    pub allowance: usize,
    /// The slots that this member's jobs fill.
    pub running: usize,
    /// The fleet's limit, if it has one.
    pub limit: Option<usize>,
    /// The members that have a lease, idle ones included.
    pub members: usize,
    /// The slots that all members hold, filled or not.
    pub held: usize,
    /// The slots that all members ask for. Above the limit, they are being rationed.
    pub wanted: usize,
    /// The keys that this member is using, if it has [joined with keys](super::FleetBuilder::join_keyed).
    pub keys: usize,
    /// What is left of the fleet's delay, whoever reported it.
    pub paused_for: Option<Duration>,
    /// How many of this member's leases have run out.
    pub leases_lost: u64,
    /// Whether this member has a fallback, and an outage to use it in.
    pub is_on_fallback: bool,
    /// The server's `maxmemory-policy` at `join`, if it can drop the fleet's keys and the server told us.
    pub eviction_policy: Option<String>,
}

/// The state of a member's link, in its [`Status`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum LinkState {
    /// The last call was answered, and the lease holds.
    #[non_exhaustive]
    Up {
        /// Whether the member is subscribed to notices. If not, it polls eight times as often while
        /// it waits for slots.
        notices: bool,
    },
    /// The last call failed, or the lease has run out. The driver keeps trying, unless it was dropped.
    Down(FleetError),
    /// The member has left.
    Left,
}
