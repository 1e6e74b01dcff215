//! Defines an atomic type that holds a guard round each operation of another.

macro_rules! atomic {
    (integer $name:ident($inner:ty) of $value:ty, holding $guard:expr) => {
        $crate::sync::wrapped::atomic!($name($inner) of $value, holding $guard);

        impl $name {
            $crate::sync::wrapped::atomic!(@change $value, $guard,
                fetch_add fetch_sub fetch_or fetch_and fetch_max fetch_min);
        }
    };
    ($name:ident$(<$t:ident>)?($inner:ty) of $value:ty, holding $guard:expr) => {
        #[derive(Debug)]
        pub(crate) struct $name$(<$t>)?($inner);

        impl$(<$t>)? $name$(<$t>)? {
            pub(crate) const fn new(value: $value) -> Self {
                Self(<$inner>::new(value))
            }

            pub(crate) fn load(&self, order: $crate::sync::Ordering) -> $value {
                let _guard = $guard;
                self.0.load(order)
            }

            pub(crate) fn store(&self, value: $value, order: $crate::sync::Ordering) {
                let _guard = $guard;
                self.0.store(value, order);
            }

            $crate::sync::wrapped::atomic!(@change $value, $guard, swap);
            $crate::sync::wrapped::atomic!(@compare $value, $guard,
                compare_exchange compare_exchange_weak);

            pub(crate) fn fetch_update(
                &self,
                set: $crate::sync::Ordering,
                fetch: $crate::sync::Ordering,
                mut update: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                let mut seen = self.load(fetch);
                loop {
                    match self.compare_exchange(seen, update(seen).ok_or(seen)?, set, fetch) {
                        Ok(before) => return Ok(before),
                        Err(now) => seen = now,
                    }
                }
            }
        }
    };
    (@change $value:ty, $guard:expr, $($method:ident)*) => {$(
        pub(crate) fn $method(&self, value: $value, order: $crate::sync::Ordering) -> $value {
            let _guard = $guard;
            self.0.$method(value, order)
        }
    )*};
    (@compare $value:ty, $guard:expr, $($method:ident)*) => {$(
        pub(crate) fn $method(
            &self,
            current: $value,
            new: $value,
            success: $crate::sync::Ordering,
            failure: $crate::sync::Ordering,
        ) -> Result<$value, $value> {
            let _guard = $guard;
            self.0.$method(current, new, success, failure)
        }
    )*};
}
pub(super) use atomic;
