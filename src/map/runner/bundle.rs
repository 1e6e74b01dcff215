//! A runner's types as one parameter, so that their bounds are written once.
//!
//! There are two traits because a struct may use only `Types`. To prove a task `Send`, the compiler
//! forgets the lifetimes in it, and can then no longer prove that a closure which borrows is `FnMut`.

use futures_core::Stream;

use crate::{
    map::{
        MapExtras, MapRetry, Weigh,
        entries::{Entries, entry::Entry},
    },
    pool::{PoolHandle, Watch},
};

pub(in crate::map) trait Types {
    type Handle: PoolHandle;
    type Inputs;
    /// Makes a job of an input.
    type Make;
    type Signal;
    type Watch;
    type Weigher;
    type Retry;
    type Extras;
    type Input;
    type Label;
    type Entries;
}

impl<P: PoolHandle, I, F, X, W, G, R, D, T, L, S> Types for (P, I, F, X, W, G, R, D, T, L, S) {
    type Handle = P;
    type Inputs = I;
    type Make = F;
    type Signal = X;
    type Watch = W;
    type Weigher = G;
    type Retry = R;
    type Extras = D;
    type Input = T;
    type Label = L;
    type Entries = S;
}

type HandleOf<B> = <B as Types>::Handle;
type InputOf<B> = <B as Types>::Input;
type LabelOf<B> = <B as Types>::Label;
type JobOf<B> = <B as Bundle>::Job;
type OutputOf<B> = <B as Bundle>::Output;
type ItemOf<B> = <B as Bundle>::Item;

/// Types that fit together.
pub(in crate::map) trait Bundle:
    Types<
        Inputs: Stream<Item = InputOf<Self>>,
        Make: FnMut(InputOf<Self>) -> JobOf<Self>,
        Signal: Future,
        Watch: Watch<OutputOf<Self>>,
        Weigher: Weigh<InputOf<Self>>,
        Retry: MapRetry<InputOf<Self>, OutputOf<Self>>,
        Extras: MapExtras<
            HandleOf<Self>,
            InputOf<Self>,
            OutputOf<Self>,
            Label = LabelOf<Self>,
            Item = ItemOf<Self>,
        >,
        Entries: Entries<Entry<HandleOf<Self>, InputOf<Self>, LabelOf<Self>, JobOf<Self>>>,
    >
{
    type Job: Future<Output = Self::Output>;
    type Output;
    /// What the map gives for each input.
    type Item;
}

impl<P, I, F, X, W, G, R, D, T, L, S, Fut> Bundle for (P, I, F, X, W, G, R, D, T, L, S)
where
    P: PoolHandle,
    I: Stream<Item = T>,
    F: FnMut(T) -> Fut,
    Fut: Future,
    X: Future,
    W: Watch<Fut::Output>,
    G: Weigh<T>,
    R: MapRetry<T, Fut::Output>,
    D: MapExtras<P, T, Fut::Output, Label = L>,
    S: Entries<Entry<P, T, L, Fut>>,
{
    type Job = Fut;
    type Output = Fut::Output;
    type Item = D::Item;
}
