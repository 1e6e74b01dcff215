//! A quota that every key has, unless it has its own.

use crate::{
    rate::Gcra,
    sync::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

/// Relaxed: it is written under the locks of all shards and that of the sweeps, and read under any one.
pub(super) struct CommonGcra {
    per_token: AtomicU64,
    per_nano: AtomicU32,
    burst: AtomicU32,
    scale: AtomicU32,
    flags: AtomicU32,
}

impl CommonGcra {
    pub(super) fn new(gcra: Gcra) -> Self {
        let common = Self {
            per_token: AtomicU64::new(0),
            per_nano: AtomicU32::new(0),
            burst: AtomicU32::new(0),
            scale: AtomicU32::new(0),
            flags: AtomicU32::new(0),
        };
        common.set(gcra);
        common
    }

    pub(super) fn set(&self, gcra: Gcra) {
        let flags = [
            gcra.states_burst,
            gcra.starts_empty,
            gcra.is_windowed,
            gcra.is_fixed,
        ];
        self.per_token.store(gcra.per_token, Relaxed);
        self.per_nano.store(gcra.per_nano, Relaxed);
        self.burst.store(gcra.burst, Relaxed);
        self.scale.store(gcra.scale, Relaxed);
        self.flags
            .store(u32::from_le_bytes(flags.map(u8::from)), Relaxed);
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Gcra {
        let [states_burst, starts_empty, is_windowed, is_fixed] =
            self.flags.load(Relaxed).to_le_bytes();
        Gcra {
            per_token: self.per_token.load(Relaxed),
            per_nano: self.per_nano.load(Relaxed),
            burst: self.burst.load(Relaxed),
            scale: self.scale.load(Relaxed),
            states_burst: states_burst != 0,
            starts_empty: starts_empty != 0,
            is_windowed: is_windowed != 0,
            is_fixed: is_fixed != 0,
        }
    }
}
