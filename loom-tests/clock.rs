//! Widening a counter.

use std::rc::Rc;

use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use permit_pool::clock::{Clock, CounterClock};

use crate::support::*;

#[test]
fn a_stale_counter_against_a_newer_reading() {
    model(3, || {
        let counter = Rc::new(AtomicU32::new(0));
        let register = counter.clone();
        let clock = Rc::new(CounterClock::new(move || register.load(Relaxed), 8, 1));
        let reader = spawn(&clock, |clock| clock.now().as_secs());
        counter.store(1, Relaxed);
        assert_eq!(clock.now().as_secs(), 1);
        assert!(reader.join().unwrap() <= 1);
        assert_eq!(clock.now().as_secs(), 1);
    });
}
