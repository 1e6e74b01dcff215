//! Where a map keeps its jobs.

pub(super) mod entry;
#[cfg(all(feature = "alloc", target_has_atomic = "ptr"))]
pub(super) mod heap;
mod inline;

use core::{pin::Pin, task::Waker};

/// Where a map's entries live, and how it learns which of them to poll. Entries never move.
pub(in crate::map) trait Entries<E> {
    /// Whether `next_woken` names only entries that were woken. If not, it names each one once for
    /// each `begin_poll`, and a round must not be cut short.
    const TRACKS_WAKES: bool;

    /// How many entries there can ever be.
    const CAPACITY: usize;

    /// Not `&self`, which would count as a read of every running future that borrows from itself.
    fn len(self: Pin<&mut Self>) -> usize;

    /// Adds an entry, whose index is the old `len`.
    fn push(self: Pin<&mut Self>, entry: E);

    /// An entry, and its own waker if it has one.
    fn get(self: Pin<&mut Self>, index: usize) -> (Pin<&mut E>, Option<&Waker>);

    /// Marks the start of one poll of the map, in which each entry is named at most twice.
    fn begin_poll(self: Pin<&mut Self>);

    /// Has `next_woken` begin with another entry than last time, so that each has its turn at that.
    fn rotate(self: Pin<&mut Self>);

    fn next_woken(self: Pin<&mut Self>) -> Option<usize>;

    /// Sees to it that `waker` is woken when an entry is, or at once if one has been.
    fn park(self: Pin<&mut Self>, waker: &Waker);
}
