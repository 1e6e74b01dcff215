//! A pool's retry budget, as pure functions of one number: the balance, in hundredths of a retry.
//!
//! The balance never passes `(MAX_RESERVE + MAX_PERCENT) × 100`, which fits a `u32` 40 times over.

use crate::bounds::{self, InvalidSetting, const_try};

/// What a retry costs. A first attempt then earns exactly its budget's percentage.
const RETRY_COST: u32 = 100;

/// How many first attempts' earnings can be saved on top of the reserve. With none, a budget
/// without a reserve could never afford a retry.
const SAVED_ATTEMPTS: u32 = 100;

const MAX_PERCENT: usize = 1_000;
const MAX_RESERVE: usize = 1_000_000;

/// Bounds a pool's retries by its first attempts, so that an outage does not multiply the load.
///
/// The budget starts with its reserve. Each first attempt, whether it succeeds or fails, earns a
/// percentage of a retry, and each retry spends a whole one. A job whose retry the budget cannot
/// pay for ends with its own last error.
///
/// Good times save little up: the budget holds at most the reserve and what 100 first attempts
/// earn. Time alone neither adds to it nor takes from it. So a quiet pool keeps what it has, and
/// gets spent retries back through new jobs: at 10%, one for every ten. For a pool with few jobs,
/// choose a high percentage or a large reserve.
///
/// ```
/// use permit_pool::RetryBudget;
///
/// // 10% of first attempts, and 10 besides: 1,000 jobs that all fail get at most 110 retries.
/// const BUDGET: RetryBudget = RetryBudget::new(10, 10);
/// assert_eq!(RetryBudget::try_new(10, 10), Ok(BUDGET));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use = "this only describes a budget; pass it to `PoolBuilder::retry_budget`"]
pub struct RetryBudget {
    percent: u32,
    reserve: u32,
}

impl RetryBudget {
    /// Allows `percent` retries for every 100 first attempts, and `reserve` retries besides.
    ///
    /// # Panics
    ///
    /// Unless `percent` is from 1 to 1,000 and `reserve` is at most 1,000,000.
    #[track_caller]
    pub const fn new(percent: u32, reserve: u32) -> Self {
        bounds::or_panic(Self::try_new(percent, reserve))
    }

    /// Like [`new`](Self::new), but returns an error where that panics.
    ///
    /// ```
    /// use permit_pool::RetryBudget;
    ///
    /// assert!(RetryBudget::try_new(20, 0).is_ok());
    /// assert!(RetryBudget::try_new(0, 20).is_err());
    /// ```
    pub const fn try_new(percent: u32, reserve: u32) -> Result<Self, InvalidSetting> {
        const_try!(bounds::try_check(
            "a retry budget's percentage",
            percent as usize,
            1,
            MAX_PERCENT
        ));
        const_try!(bounds::try_check(
            "a retry budget's reserve",
            reserve as usize,
            0,
            MAX_RESERVE
        ));
        Ok(Self { percent, reserve })
    }

    /// The balance of a new pool.
    pub(crate) const fn initial_balance(self) -> u32 {
        self.reserve * RETRY_COST
    }

    /// The balance after a first attempt. A full one comes back unchanged, and needs no write.
    pub(crate) fn deposit(self, balance: u32) -> u32 {
        let full = self.initial_balance() + SAVED_ATTEMPTS * self.percent;
        balance.saturating_add(self.percent).min(full)
    }

    /// The balance after a retry, or `None` if it cannot pay for one.
    pub(crate) const fn withdraw(self, balance: u32) -> Option<u32> {
        balance.checked_sub(RETRY_COST)
    }
}

#[cfg(test)]
#[cfg(not(loom))]
mod tests {
    use std::string::ToString;

    use super::*;

    /// The retries that `jobs` get, one job after another, if each would like four.
    fn retries_in_outage(budget: RetryBudget, mut balance: u32, jobs: u32) -> u32 {
        let mut retries = 0;
        for _ in 0..jobs {
            balance = budget.deposit(balance);
            for _ in 0..4 {
                if let Some(left) = budget.withdraw(balance) {
                    (balance, retries) = (left, retries + 1);
                }
            }
        }
        retries
    }

    #[test]
    fn an_outage_gets_the_percentage_and_the_reserve() {
        for (percent, reserve, retries) in [(10, 10, 110), (1, 0, 10), (33, 0, 330), (250, 7, 2507)]
        {
            let budget = RetryBudget::new(percent, reserve);
            assert_eq!(
                retries_in_outage(budget, budget.initial_balance(), 1000),
                retries
            );
        }
    }

    #[test]
    fn a_long_run_of_successes_saves_little_up() {
        let budget = RetryBudget::new(10, 10);
        let successes = if cfg!(miri) { 1000 } else { 1_000_000 };
        let saved = (0..successes).fold(budget.initial_balance(), |balance, _| {
            budget.deposit(balance)
        });
        assert_eq!(budget.deposit(saved), saved);
        // Twenty are saved, and the first job's earnings find no room.
        assert_eq!(retries_in_outage(budget, saved, 1000), 119);
    }

    #[test]
    fn a_spent_budget_has_a_retry_again_after_ten_first_attempts() {
        let budget = RetryBudget::new(10, 10);
        assert_eq!(retries_in_outage(budget, 0, 9), 0);
        assert_eq!(retries_in_outage(budget, 0, 10), 1);
    }

    #[test]
    fn the_largest_budget_does_not_overflow() {
        let budget = RetryBudget::new(1000, 1_000_000);
        assert_eq!(budget.deposit(u32::MAX), 100_100_000);
    }

    #[test]
    fn a_setting_out_of_range_gives_an_error_and_a_panic_in_the_same_words() {
        for (percent, reserve, message) in [
            (0, 0, "percentage must be from 1 to 1000, but is 0"),
            (1001, 0, "percentage must be from 1 to 1000, but is 1001"),
            (
                1,
                1_000_001,
                "reserve must be from 0 to 1000000, but is 1000001",
            ),
        ] {
            let error = RetryBudget::try_new(percent, reserve)
                .unwrap_err()
                .to_string();
            assert_eq!(error.strip_prefix("a retry budget's "), Some(message));
            let panic =
                std::panic::catch_unwind(|| RetryBudget::new(percent, reserve)).unwrap_err();
            assert_eq!(panic.downcast_ref(), Some(&error));
        }
    }
}
