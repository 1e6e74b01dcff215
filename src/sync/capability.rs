//! Branches that drop out of firmware which has no way to take them.
//!
//! A [`Hook`](super::Hook) leaves out whole functions. A capability whose code is spread through other
//! functions has a global flag instead, which only the calls that turn it on ever set. If a program has
//! none of them, link-time optimisation finds the flag constant, and removes the branches behind it.
//! A flag only ever guards a test of the pool's own state, so one pool does not affect another. No
//! `unsafe` code may rely on one.
//!
//! Relaxed: a thread sets the flag before it builds the pool or stores the delay, so whoever can see
//! that pool or delay also sees the flag.
//!
//! Other targets have no flags, and every capability counts as used. So what needs `std`, such as keys
//! and fleets, sets none. `examples/firmware/src/bin/capabilities.rs` tries every call that sets one
//! on a single core.

pub(crate) use form::{Capabilities, WindowsNote};

#[derive(Clone, Copy)]
pub(crate) enum Capability {
    Shares,
    /// The part of `max_queued` that lets in more jobs while slots are idle.
    QueueBound,
    /// Rates, meters and delays, and so offers.
    Conditions,
    Adaptive,
    Latency,
    /// `pause_for`, and reported delays. No builder turns on this one or those below.
    Delays,
    /// A job's own cost on a rate.
    RateCosts,
    /// Fixed windows. A bucket notes their use before it does any arithmetic on one.
    Windows,
}

#[cfg(target_os = "none")]
mod form {
    use super::Capability;
    use crate::sync::{AtomicBool, Ordering::Relaxed};

    // Apart, so that each can be found constant by itself.
    static SHARES: AtomicBool = AtomicBool::new(false);
    static QUEUE_BOUND: AtomicBool = AtomicBool::new(false);
    static CONDITIONS: AtomicBool = AtomicBool::new(false);
    static ADAPTIVE: AtomicBool = AtomicBool::new(false);
    static LATENCY: AtomicBool = AtomicBool::new(false);
    static DELAYS: AtomicBool = AtomicBool::new(false);
    static RATE_COSTS: AtomicBool = AtomicBool::new(false);
    static WINDOWS: AtomicBool = AtomicBool::new(false);

    impl Capability {
        #[inline(always)]
        fn flag(self) -> &'static AtomicBool {
            match self {
                Self::Shares => &SHARES,
                Self::QueueBound => &QUEUE_BOUND,
                Self::Conditions => &CONDITIONS,
                Self::Adaptive => &ADAPTIVE,
                Self::Latency => &LATENCY,
                Self::Delays => &DELAYS,
                Self::RateCosts => &RATE_COSTS,
                Self::Windows => &WINDOWS,
            }
        }

        #[inline(always)]
        pub(crate) fn is_used(self) -> bool {
            self.flag().load(Relaxed)
        }

        #[inline(always)]
        pub(crate) fn note_use(self) {
            self.flag().store(true, Relaxed);
        }
    }

    /// What a builder turned on. A `const fn` cannot set a flag, so it leaves a function that does.
    #[derive(Clone, Copy)]
    pub(crate) struct Capabilities([Option<fn()>; Capability::Delays as usize]);

    impl Capabilities {
        pub(crate) const NONE: Self = Self([None; Capability::Delays as usize]);

        #[inline(always)]
        pub(crate) const fn add(&mut self, capability: Capability) {
            self.0[capability as usize] = Some(match capability {
                Capability::Shares => || Capability::Shares.note_use(),
                Capability::Conditions => || Capability::Conditions.note_use(),
                Capability::Adaptive => || Capability::Adaptive.note_use(),
                Capability::Latency => || Capability::Latency.note_use(),
                Capability::QueueBound => || Capability::QueueBound.note_use(),
                Capability::Delays | Capability::RateCosts | Capability::Windows => unreachable!(),
            });
        }

        #[inline(never)]
        pub(crate) fn note_use(&self) {
            self.0.iter().flatten().for_each(|note_use| note_use());
        }
    }

    /// The same for a quota, which has room for only one.
    #[derive(Clone, Copy)]
    pub(crate) struct WindowsNote(Option<fn()>);

    impl WindowsNote {
        pub(crate) const NONE: Self = Self(None);
        pub(crate) const USED: Self = Self(Some(|| Capability::Windows.note_use()));

        #[inline(always)]
        pub(crate) fn note_use(self) {
            self.0.inspect(|note_use| note_use());
        }
    }
}

#[cfg(not(target_os = "none"))]
mod form {
    use super::Capability;

    impl Capability {
        #[inline(always)]
        pub(crate) fn is_used(self) -> bool {
            true
        }

        #[inline(always)]
        pub(crate) fn note_use(self) {}
    }

    #[derive(Clone, Copy)]
    pub(crate) struct Capabilities;

    impl Capabilities {
        pub(crate) const NONE: Self = Self;

        #[inline(always)]
        pub(crate) const fn add(&mut self, _: Capability) {}

        #[inline(always)]
        pub(crate) fn note_use(&self) {}
    }

    #[derive(Clone, Copy)]
    pub(crate) struct WindowsNote;

    impl WindowsNote {
        pub(crate) const NONE: Self = Self;
        pub(crate) const USED: Self = Self;

        #[inline(always)]
        pub(crate) fn note_use(self) {}
    }
}

// It is no part of a quota's value.
impl PartialEq for WindowsNote {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for WindowsNote {}

impl core::fmt::Debug for WindowsNote {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("..")
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for WindowsNote {
    fn format(&self, _: defmt::Formatter<'_>) {}
}
