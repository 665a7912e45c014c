//! Decodes a [`Yaml`] tree into typed fields. The type alone decides whether text is a number or a boolean.

use super::{Data, Mistake, Pair, Yaml};
use serde::de::value::SeqDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};

pub fn parse_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

impl Yaml {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Mistake> {
        T::deserialize(self).map_err(|mistake| mistake.at(self.at))
    }

    fn scalar(&self, expected: &str) -> Result<std::borrow::Cow<'_, str>, Mistake> {
        self.text().ok_or_else(|| Mistake::new(self.at, format!("expected {expected}, not {}", self.shape())))
    }

    fn parsed<T>(&self, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Mistake> {
        let text = self.scalar(expected)?;
        parse(&text).ok_or_else(|| Mistake::new(self.at, format!("expected {expected}, not `{text}`")))
    }

    fn placed<T>(&self, outcome: Result<T, Mistake>) -> Result<T, Mistake> {
        outcome.map_err(|mistake| mistake.at(self.at))
    }
}

impl de::Error for Mistake {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Mistake::unplaced(message.to_string())
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        Mistake::unknown("key", field, expected.iter().copied())
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        Mistake::unknown("value", variant, expected.iter().copied())
    }

    fn missing_field(field: &'static str) -> Self {
        Mistake::unplaced(format!("`{field}` is missing here"))
    }
}

macro_rules! whole_numbers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
            self.placed(visitor.visit_u64(self.parsed("a whole number", |text| text.parse().ok())?))
        }
    )*};
}

impl<'de> Deserializer<'de> for &Yaml {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let text = self.scalar("text")?;
        if text.contains('\0') {
            return Err(Mistake::new(self.at, "text cannot hold a NUL character"));
        }
        self.placed(visitor.visit_string(text.into_owned()))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_bool(self.parsed("true or false", parse_bool)?)
    }

    whole_numbers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Mistake> {
        self.placed(visitor.visit_newtype_struct(self))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.placed(visitor.visit_seq(Items(self.items().iter())))
    }

    /// Asking for a tuple of one gives text with its expressions still apart, as in [`Data::Spliced`].
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Mistake> {
        let parts = match &self.data {
            Data::Spliced(parts) => parts.clone(),
            _ => vec![vec![self.scalar("a script as text")?.into_owned()]],
        };
        self.placed(visitor.visit_seq(SeqDeserializer::new([parts].into_iter())))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        self.placed(visitor.visit_map(Pairs { rest: self.pairs("this")?.iter(), value: None }))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        self.placed(
            visitor.visit_map(Pairs { rest: self.pairs("this")?.iter().filter(|pair| !pair.is_free()), value: None }),
        )
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        self.placed(visitor.visit_enum(self.scalar("text")?.into_owned().into_deserializer()))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(i8 i16 i32 i64 f32 f64 char str string bytes byte_buf unit unit_struct tuple_struct identifier);
}

struct Pairs<'a, I> {
    rest: I,
    value: Option<&'a Yaml>,
}

impl<'a, 'de, I: Iterator<Item = &'a Pair>> MapAccess<'de> for Pairs<'a, I> {
    type Error = Mistake;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Mistake> {
        let Some(pair) = self.rest.next() else { return Ok(None) };
        self.value = Some(&pair.value);
        seed.deserialize(pair.key.as_str().into_deserializer())
            .map(Some)
            .map_err(|mistake: Mistake| mistake.at(pair.at))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Mistake> {
        let value = self.value.take().expect("serde asks for a key first");
        value.placed(seed.deserialize(value))
    }
}

struct Items<'a>(std::slice::Iter<'a, Yaml>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Mistake;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Mistake> {
        self.0.next().map(|item| item.placed(seed.deserialize(item))).transpose()
    }
}
