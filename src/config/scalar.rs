//! A field's value, before it is parsed.

use core::fmt;
use std::string::{String, ToString};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, VariantAccess},
};

use super::values::at;

/// A value as text, whatever its type in the file: the environment has only text, and some JSON has
/// only floats. It is parsed later, where an error can name its field.
#[derive(Clone)]
pub(super) struct Scalar(String);

impl Scalar {
    pub(super) fn read<T, E: fmt::Display>(
        &self,
        field: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, String> {
        at(field, parse(self.0.trim()))
    }

    /// Reads one of `names`, which RON writes without quotes and gives only to an enum.
    pub(super) fn of_variant<'de, D: Deserializer<'de>>(
        deserializer: D,
        name: &'static str,
        names: &'static [&'static str],
    ) -> Result<Self, D::Error> {
        deserializer.deserialize_enum(name, names, ScalarVisitor)
    }
}

/// [`Scalar::read`], for a field that may be absent.
pub(super) fn optional<T, E: fmt::Display>(
    value: &Option<Scalar>,
    field: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, String> {
    let value = value.as_ref().map(|value| value.read(field, parse));
    value.transpose()
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor)
    }
}

struct ScalarVisitor;

macro_rules! visit_as_text {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Scalar, E> {
            Ok(Scalar(value.to_string()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for ScalarVisitor {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, true or false")
    }

    visit_as_text!(visit_str: &str, visit_bool: bool, visit_u64: u64, visit_i64: i64, visit_f64: f64);

    fn visit_enum<A: de::EnumAccess<'de>>(self, data: A) -> Result<Scalar, A::Error> {
        let (name, variant) = data.variant_seed(VariantName)?;
        variant.unit_variant().map(|()| name)
    }

    // No field accepts the next three. They fail when they are parsed, under the field's name.

    fn visit_unit<E: de::Error>(self) -> Result<Scalar, E> {
        self.visit_str("null")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_seq(list)?;
        self.visit_str("[...]")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_map(table)?;
        self.visit_str("{...}")
    }
}

struct VariantName;

impl<'de> de::DeserializeSeed<'de> for VariantName {
    type Value = Scalar;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Scalar, D::Error> {
        deserializer.deserialize_identifier(ScalarVisitor)
    }
}
