//! Records that refer to each other by index, and lists that are linked through them.

use core::{
    cmp::Ordering,
    marker::PhantomData,
    num::NonZeroU32,
    ops::{Index, IndexMut},
};
use std::{collections::BTreeSet, vec::Vec};

use slab::Slab;

#[cfg(all(test, not(loom)))]
use super::tests::count_visits;

/// Tests measure a call's work by the records that it visits.
#[cfg(not(all(test, not(loom))))]
#[inline(always)]
fn count_visits(_records: usize) {}

const PAGE: usize = 1024;

/// Names a record of an [`Arena`] until that is removed.
pub(crate) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

impl<T> Id<T> {
    /// The first record of an arena, and the least id.
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN, PhantomData);

    pub(super) fn at(index: usize) -> Self {
        let number = u32::try_from(index + 1).ok().and_then(NonZeroU32::new);
        Self(number.expect("no machine holds 2^32 records"), PhantomData)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

// By hand, because a derive would ask the same of `T`.
impl<T> Copy for Id<T> {}
impl<T> Eq for Id<T> {}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Ord for Id<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> PartialOrd for Id<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// No record can move. So they are kept in pages, the first that has room is filled, and a page that
/// empties is freed: a few records that outlast a crowd keep only their own pages.
pub(super) struct Arena<T> {
    pages: Vec<Slab<T>>,
    with_room: BTreeSet<usize>,
    len: usize,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self {
            pages: Vec::new(),
            with_room: BTreeSet::new(),
            len: 0,
        }
    }
}

impl<T> Arena<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn insert(&mut self, record: T) -> Id<T> {
        let number = self
            .with_room
            .first()
            .copied()
            .unwrap_or_else(|| self.add_page());
        let page = &mut self.pages[number];
        let id = Id::at(number * PAGE + page.insert(record));
        if page.len() == PAGE {
            self.with_room.remove(&number);
        }
        self.len += 1;
        id
    }

    #[cold]
    fn add_page(&mut self) -> usize {
        self.with_room.insert(self.pages.len());
        self.pages.push(Slab::new());
        self.pages.len() - 1
    }

    #[inline]
    pub(super) fn remove(&mut self, id: Id<T>) -> T {
        let number = id.index() / PAGE;
        let page = &mut self.pages[number];
        let record = page.remove(id.index() % PAGE);
        if page.len() == PAGE - 1 {
            self.with_room.insert(number);
        } else if page.is_empty() && number > 0 {
            *page = Slab::new();
        }
        self.len -= 1;
        record
    }

    /// For an id whose record may have been removed, and its place used again.
    pub(super) fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        count_visits(1);
        self.pages[id.index() / PAGE].get_mut(id.index() % PAGE)
    }

    pub(super) fn ids_where(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Id<T>> {
        count_visits(self.len());
        let mut ids = Vec::new();
        for (number, page) in self.pages.iter().enumerate() {
            let wanted = page.iter().filter(|(_, record)| is_wanted(record));
            ids.extend(wanted.map(|(index, _)| Id::at(number * PAGE + index)));
        }
        ids
    }
}

impl<T> Index<Id<T>> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id<T>) -> &T {
        count_visits(1);
        &self.pages[id.index() / PAGE][id.index() % PAGE]
    }
}

impl<T> IndexMut<Id<T>> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        count_visits(1);
        &mut self.pages[id.index() / PAGE][id.index() % PAGE]
    }
}

/// A record's neighbours in the one [`IdList`] that it is in.
pub(super) struct Links<T> {
    previous: Option<Id<T>>,
    pub(super) next: Option<Id<T>>,
}

impl<T> Links<T> {
    pub(super) const NONE: Self = Self {
        previous: None,
        next: None,
    };
}

pub(super) trait Linked: Sized {
    fn links(&mut self) -> &mut Links<Self>;
}

pub(super) struct IdList<T> {
    pub(super) first: Option<Id<T>>,
    pub(super) last: Option<Id<T>>,
}

impl<T: Linked> Default for IdList<T> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<T: Linked> IdList<T> {
    pub(super) const EMPTY: Self = Self {
        first: None,
        last: None,
    };

    /// Puts `id` in front of `next`, or with `None` at the back.
    #[inline]
    pub(super) fn insert(&mut self, arena: &mut Arena<T>, id: Id<T>, next: Option<Id<T>>) {
        let previous = self.link_back_from(arena, next).replace(id);
        *self.link_on_from(arena, previous) = Some(id);
        *arena[id].links() = Links { previous, next };
    }

    #[inline]
    pub(super) fn remove(&mut self, arena: &mut Arena<T>, id: Id<T>) {
        let Links { previous, next } = *arena[id].links();
        *self.link_back_from(arena, next) = previous;
        *self.link_on_from(arena, previous) = next;
    }

    #[inline]
    fn link_back_from<'a>(
        &'a mut self,
        arena: &'a mut Arena<T>,
        id: Option<Id<T>>,
    ) -> &'a mut Option<Id<T>> {
        id.map_or(&mut self.last, |id| &mut arena[id].links().previous)
    }

    #[inline]
    fn link_on_from<'a>(
        &'a mut self,
        arena: &'a mut Arena<T>,
        id: Option<Id<T>>,
    ) -> &'a mut Option<Id<T>> {
        id.map_or(&mut self.first, |id| &mut arena[id].links().next)
    }
}
