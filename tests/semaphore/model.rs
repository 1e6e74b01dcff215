//! Random calls, compared after each one with a semaphore that is plain sequential code.

use std::{cmp::Reverse, task::Poll};

use permit_pool::{Acquire, Priority, Semaphore, SemaphorePermit};

use crate::support::*;

const MAX: usize = Semaphore::MAX_PERMITS;

struct Waiter<'a> {
    need: u32,
    priority: Priority,
    granted: bool,
    task: Task<Acquire<'a>>,
}

struct Model<'a> {
    /// Negative while a reduction is being paid off.
    free: i128,
    closed: bool,
    waiters: Vec<Waiter<'a>>,
    held: Vec<SemaphorePermit<'a>>,
}

impl Model<'_> {
    fn grant(&mut self) {
        while !self.closed {
            let queued = self.waiters.iter_mut().filter(|waiter| !waiter.granted);
            match queued.min_by_key(|waiter| Reverse(waiter.priority)) {
                Some(next) if i128::from(next.need) <= self.free => {
                    self.free -= i128::from(next.need);
                    next.granted = true;
                }
                _ => return,
            }
        }
    }

    fn available(&self) -> i128 {
        let queued = self
            .waiters
            .iter()
            .filter(|waiter| !waiter.granted && !self.closed);
        (self.free - queued.map(|waiter| i128::from(waiter.need)).sum::<i128>()).max(0)
    }

    fn poll(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        match waiter.task.poll() {
            Poll::Pending => return assert!(!waiter.granted && !self.closed),
            Poll::Ready(Ok(permit)) => {
                assert!(waiter.granted && !self.closed);
                self.held.push(permit);
                waiter.granted = false;
            }
            Poll::Ready(Err(_)) => assert!(self.closed),
        }
        self.remove(index);
    }

    fn remove(&mut self, index: usize) {
        let waiter = self.waiters.remove(index);
        self.free += i128::from(waiter.need) * i128::from(waiter.granted);
        drop(waiter.task.future);
        assert_eq!(waiter.task.wakes.clones(), 0);
    }
}

/// With `deep_debts`, the balance is at times too low to take any more demand, as it is when heavy
/// waiters pile up on a 32-bit target.
fn run(seed: u64, deep_debts: bool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let permits = random.usize(..6);
    let semaphore = Semaphore::new(permits);
    let mut model = Model {
        free: permits as i128,
        closed: false,
        waiters: Vec::new(),
        held: Vec::new(),
    };
    let mut has_had_deep_debt = false;
    for step in 0..if cfg!(miri) { 30 } else { 300 } {
        let n = random.u32(1..5);
        match random.u32(..100) {
            0..30 => {
                let priority = random
                    .choice([Priority::Low, Priority::Normal, Priority::High])
                    .unwrap();
                let task = Task::new(semaphore.acquire_many(n).priority(priority));
                model.waiters.push(Waiter {
                    need: n,
                    priority,
                    granted: false,
                    task,
                });
                model.grant();
                model.poll(model.waiters.len() - 1);
            }
            30..50 if !model.waiters.is_empty() => model.poll(random.usize(..model.waiters.len())),
            50..60 if !model.waiters.is_empty() => {
                model.remove(random.usize(..model.waiters.len()))
            }
            60..80 if !model.held.is_empty() => {
                let permit = model.held.swap_remove(random.usize(..model.held.len()));
                model.free += permit.num_permits() as i128;
            }
            80..85 => {
                let may_pass = !model.closed && model.available() >= i128::from(n);
                let permit = semaphore.try_acquire_many(n).ok();
                // Waiters who did not fit bar all newcomers, and not just those who would overtake.
                let barred =
                    has_had_deep_debt && model.waiters.iter().any(|waiter| !waiter.granted);
                assert!(
                    permit.is_some() == may_pass || (barred && may_pass),
                    "seed {seed}, step {step}"
                );
                model.free -= i128::from(n) * i128::from(permit.is_some());
                model.held.extend(permit);
            }
            85..90 => {
                semaphore.add_permits(n as usize);
                model.free += i128::from(n);
            }
            90..93 => {
                semaphore.reduce_permits(n as usize);
                model.free -= i128::from(n);
            }
            93..99 if deep_debts && model.free < -(MAX as i128) / 2 => {
                semaphore.add_permits(MAX);
                model.free += MAX as i128;
            }
            93..99 if deep_debts => {
                semaphore.reduce_permits(MAX);
                model.free -= MAX as i128;
                has_had_deep_debt = true;
            }
            99 if random.u8(..4) == 0 => {
                semaphore.close();
                model.closed = true;
            }
            _ => {}
        }
        model.grant();
        for waiter in &model.waiters {
            assert_eq!(
                waiter.task.is_woken(),
                waiter.granted || model.closed,
                "seed {seed}, step {step}"
            );
        }
        if !has_had_deep_debt || model.waiters.is_empty() {
            assert_eq!(
                semaphore.available_permits() as i128,
                model.available(),
                "seed {seed}, step {step}"
            );
        }
    }
}

#[test]
fn agrees_with_a_sequential_model() {
    (0..many(1000) as u64).for_each(|seed| run(seed, false));
}

#[test]
fn agrees_with_it_when_demand_does_not_fit_the_balance() {
    (0..many(1000) as u64).for_each(|seed| run(seed, true));
}
