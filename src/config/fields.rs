//! Functions for `#[serde(deserialize_with)]`, for keys that may be empty and lists that may be a single value.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, IgnoredAny, IntoDeserializer, MapAccess, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

/// Reads a `Checked`, and keeps the plain value.
pub(super) fn one<'de, D: Deserializer<'de>, Checked: Deserialize<'de> + Into<T>, T>(input: D) -> Result<T, D::Error> {
    Checked::deserialize(input).map(Into::into)
}

/// Like [`one`], for a key that may be left out.
pub(super) fn optional<'de, D, Checked, T>(input: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    Checked: Deserialize<'de> + Into<T>,
{
    Ok(Option::<Checked>::deserialize(input)?.map(Into::into))
}

/// Reads a key whose empty value means the same as leaving the key out.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// Like [`one`], for a list. An empty value is an empty list, and a single value is a list of one.
pub(super) fn list<'de, D, Checked, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    Checked: Deserialize<'de> + Into<T>,
{
    Ok(input.deserialize_any(ListVisitor::<Checked>(PhantomData))?.into_iter().map(Into::into).collect())
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list, with `- ` before each entry")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(text.into_deserializer())?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| entries.next_element_seed(EntryVisitor(PhantomData)).transpose()).collect()
    }

    /// Templates write `{}` for anything that is empty.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<T>, A::Error> {
        match map.next_key::<IgnoredAny>()? {
            None => Ok(Vec::new()),
            Some(_) => Err(de::Error::invalid_type(Unexpected::Map, &self)),
        }
    }
}

/// Lets `T` say what it expected when an entry has the wrong shape. The YAML library would not ask it.
struct EntryVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::DeserializeSeed<'de> for EntryVisitor<T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<T, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for EntryVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("one entry of the list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        T::deserialize(text.into_deserializer())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map))
    }
}
