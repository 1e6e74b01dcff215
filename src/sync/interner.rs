//! Gives each distinct value a small number, for as long as the program runs.

use alloc::vec::Vec;

pub(crate) struct Interner<T>(Lock<Vec<T>>);

impl<T: Copy + PartialEq> Interner<T> {
    pub(crate) const fn new() -> Self {
        Self(Lock::new(Vec::new()))
    }

    pub(crate) fn index_of(&self, value: T) -> u32 {
        let index = with(&self.0, |values| {
            let known = values.iter().position(|&other| other == value);
            known.unwrap_or_else(|| {
                values.push(value);
                values.len() - 1
            })
        });
        u32::try_from(index).expect("no machine has the memory for so many")
    }

    pub(crate) fn get(&self, index: u32) -> T {
        with(&self.0, |values| values[index as usize])
    }
}

// std's own under loom too, whose locks cannot be statics.
#[cfg(any(feature = "std", loom))]
type Lock<T> = std::sync::Mutex<T>;
#[cfg(not(any(feature = "std", loom)))]
type Lock<T> = super::TryLock<T>;

#[cfg(any(feature = "std", loom))]
fn with<T, R>(lock: &Lock<T>, visit: impl FnOnce(&mut T) -> R) -> R {
    visit(
        &mut lock
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner),
    )
}

#[cfg(not(any(feature = "std", loom)))]
fn with<T, R>(lock: &Lock<T>, visit: impl Fn(&mut T) -> R) -> R {
    lock.wait_with(visit)
}
