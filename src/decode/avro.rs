//! Reads Avro's binary encoding into builders.

use std::borrow::Cow;

use super::builder::{Builder, Values};
use super::context::Context;
use super::fault::{Decoded, Fault, deeper};
use super::scalar::{Meaning, Scalar};
use super::wire::Wire;
use crate::change::number::special_double;
use crate::change::render;

#[derive(Clone, Copy)]
pub struct Input<'a> {
    bytes: &'a [u8],
    /// Items can take no bytes at all, so their number needs a bound of its own.
    steps: usize,
    /// How many recursive references enclose the current value.
    depth: usize,
}

#[cold]
fn invalid(what: &str) -> Fault {
    Fault::bad(format_args!("invalid Avro: {what}"))
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, steps: (1 << 20) + 16 * bytes.len(), depth: 0 }
    }

    pub fn end(&self) -> Decoded<()> {
        if self.bytes.is_empty() {
            Ok(())
        } else {
            Err(invalid("bytes follow the value, so it was written with another schema"))
        }
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Decoded<&'a [u8]> {
        self.bytes.split_off(..length).ok_or_else(|| invalid("it ends too early"))
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| invalid("it ends too early"))
    }

    /// Union indexes and most lengths take one byte.
    #[inline(always)]
    fn long(&mut self) -> Decoded<i64> {
        let [byte @ ..0x80, rest @ ..] = self.bytes else { return self.longer() };
        self.bytes = rest;
        Ok(i64::from(byte >> 1) ^ -i64::from(byte & 1))
    }

    #[inline]
    fn longer(&mut self) -> Decoded<i64> {
        let mut zigzag = 0_u64;
        for (at, &byte) in self.bytes.iter().enumerate().take(10) {
            zigzag |= u64::from(byte & 0x7F) << (7 * at);
            if byte < 0x80 && (at < 9 || byte < 2) {
                self.bytes = &self.bytes[at + 1..];
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
        }
        Err(invalid(if self.bytes.len() < 10 { "it ends too early" } else { "a number is too long" }))
    }

    #[inline(always)]
    fn index(&mut self) -> Decoded<usize> {
        self.long()?.try_into().map_err(|_| invalid("a length or index is negative"))
    }

    #[inline(always)]
    fn sized(&mut self) -> Decoded<&'a [u8]> {
        let length = self.index()?;
        self.take(length)
    }

    #[inline(always)]
    fn branch<'w>(&mut self, branches: &'w [Wire]) -> Decoded<(usize, &'w Wire)> {
        let index = self.index()?;
        Ok((index, branches.get(index).ok_or_else(|| invalid("a union index is out of range"))?))
    }

    /// Steps into a union, if `wire` is one.
    #[inline(always)]
    pub fn resolve<'w>(&mut self, wire: &'w Wire) -> Decoded<&'w Wire> {
        if let Wire::Union(branches) = wire { Ok(self.branch(branches)?.1) } else { Ok(wire) }
    }

    #[inline]
    fn step(&mut self, count: u64) -> Decoded<()> {
        self.steps = usize::try_from(count)
            .ok()
            .and_then(|count| self.steps.checked_sub(count))
            .ok_or_else(|| invalid("it claims more items than it can hold"))?;
        Ok(())
    }

    pub fn items(&mut self, mut visit: impl FnMut(&mut Self) -> Decoded<()>) -> Decoded<()> {
        loop {
            let count = self.long()?;
            if count == 0 {
                return Ok(());
            }
            if count < 0 {
                self.index()?;
            }
            self.step(count.unsigned_abs())?;
            for _ in 0..count.unsigned_abs() {
                visit(self)?;
            }
        }
    }

    /// The next value; a nested one is passed over, and comes as null.
    #[inline(always)]
    pub fn scalar(&mut self, wire: &'a Wire) -> Decoded<Scalar<'a>> {
        Ok(match self.resolve(wire)? {
            Wire::Boolean => match self.array()? {
                [byte @ (0 | 1)] => Scalar::Bool(byte == 1),
                _ => return Err(invalid("a boolean is neither 0 nor 1")),
            },
            Wire::Int => {
                Scalar::Int(i32::try_from(self.long()?).map_err(|_| invalid("an int is out of range"))?.into())
            }
            Wire::Long => Scalar::Int(self.long()?),
            Wire::Float => Scalar::Float(f32::from_le_bytes(self.array()?)),
            Wire::Double => Scalar::Double(f64::from_le_bytes(self.array()?)),
            Wire::Bytes => Scalar::Bytes(self.sized()?.into()),
            Wire::Fixed(length) => Scalar::Bytes(self.take(*length)?.into()),
            Wire::String => Scalar::Text(
                simdutf8::basic::from_utf8(self.sized()?).map_err(|_| invalid("a string is not UTF-8"))?.into(),
            ),
            Wire::Enum(symbols) => Scalar::Text(Cow::Borrowed(
                symbols.get(self.index()?).ok_or_else(|| invalid("an enum index is out of range"))?,
            )),
            other => self.skip_nested(other).map(|()| Scalar::Null)?,
        })
    }

    #[inline(always)]
    pub fn skip(&mut self, wire: &Wire) -> Decoded<()> {
        match self.resolve(wire)? {
            Wire::Null | Wire::Union(_) => Ok(()),
            Wire::Boolean => self.take(1).map(drop),
            Wire::Int | Wire::Long | Wire::Enum(_) => self.long().map(drop),
            Wire::Float => self.take(4).map(drop),
            Wire::Double => self.take(8).map(drop),
            Wire::Bytes | Wire::String => self.sized().map(drop),
            Wire::Fixed(length) => self.take(*length).map(drop),
            nested => self.skip_nested(nested),
        }
    }

    fn skip_nested(&mut self, wire: &Wire) -> Decoded<()> {
        match wire {
            Wire::Array(element) => self.items(|input| input.skip(element)),
            Wire::Map(value) => self.items(|input| input.sized().and_then(|_| input.skip(value))),
            Wire::Record(fields) => {
                self.step(fields.len() as u64).and_then(|()| fields.iter().try_for_each(|(_, field)| self.skip(field)))
            }
            Wire::Recursive(enclosing) => {
                self.inside(|input| enclosing.0.get().map_or(Ok(()), |wire| input.skip(wire)))
            }
            _ => Ok(()),
        }
    }

    fn inside<T>(&mut self, read: impl FnOnce(&mut Self) -> Decoded<T>) -> Decoded<T> {
        self.depth = deeper(self.depth)?;
        read(self).inspect(|_| self.depth -= 1)
    }

    fn json(&mut self, wire: &'a Wire, context: &mut Context<'_>) -> Decoded<String> {
        let mut members = Vec::new();
        let text = match self.resolve(wire)? {
            Wire::Recursive(enclosing) => {
                return self.inside(|input| input.json(enclosing.0.get().unwrap_or(&Wire::Null), context));
            }
            Wire::Record(fields) => {
                for (name, wire) in fields {
                    context.charge(name.len() + 8)?;
                    members.push((name.clone(), self.json(wire, context)?));
                }
                render::object(members.into_iter())
            }
            Wire::Map(value) => {
                self.items(|input| {
                    let name = input.scalar(&Wire::String)?.as_text(false).unwrap_or_default().into_owned();
                    input.json(value, context).map(|text| members.push((name, text)))
                })?;
                render::object(members.into_iter())
            }
            Wire::Array(element) => {
                let mut items = Vec::new();
                self.items(|input| {
                    context.charge(8).and_then(|()| input.json(element, context)).map(|text| items.push(text))
                })?;
                format!("[{}]", items.join(","))
            }
            wire => match self.scalar(wire)? {
                Scalar::Null => "null".to_owned(),
                value => {
                    let text = value.as_text(false).unwrap_or_default().into_owned();
                    let is_text =
                        matches!(value, Scalar::Text(_) | Scalar::Bytes(_)) || special_double(&text).is_some();
                    if is_text { render::quoted(text) } else { text }
                }
            },
        };
        Ok(text)
    }

    pub fn read(&mut self, wire: &'a Wire, builder: &mut Builder, context: &mut Context<'_>) -> Decoded<()> {
        match (wire, &mut builder.values) {
            (Wire::Union(branches), values) => {
                let (index, branch) = self.branch(branches)?;
                let members_before =
                    |end: usize| branches[..end].iter().filter(|branch| !matches!(branch, Wire::Null)).count();
                match values {
                    Values::Struct(fields) if *branch != Wire::Null && members_before(branches.len()) > 1 => {
                        let (_, member) = fields
                            .get_mut(members_before(index))
                            .ok_or_else(|| invalid("a union does not match its type"))?;
                        self.read(branch, member, context)?;
                    }
                    _ => return self.read(branch, builder, context),
                }
            }
            (Wire::Record(wires), Values::Struct(fields)) => {
                wires.iter().zip(fields).try_for_each(|((_, wire), (_, field))| self.read(wire, field, context))?
            }
            (Wire::Record(wires), _) if builder.meaning == Meaning::VariableDecimal => {
                return builder.push(&self.variable_decimal(wires)?, context);
            }
            (Wire::Record(wires), _) if wires.is_empty() => return builder.push(&Scalar::Json("{}"), context),
            (Wire::Array(element), Values::Repeated(_, parts)) => self.items(|input| {
                context.charge(parts.iter().map(|part| part.width).sum())?;
                match (&**element, parts.as_mut_slice()) {
                    (Wire::Record(entry), pair @ [_, _]) => {
                        entry.iter().zip(pair).try_for_each(|((_, wire), part)| input.read(wire, part, context))
                    }
                    (_, parts) => input.read(element, &mut parts[0], context),
                }
            })?,
            (Wire::Map(value), Values::Repeated(_, parts)) if parts.len() == 2 => self.items(|input| {
                context.charge(parts[1].width)?;
                input.read(&Wire::String, &mut parts[0], context)?;
                input.read(value, &mut parts[1], context)
            })?,
            (Wire::Recursive(_), _) => return builder.push(&Scalar::Text(self.json(wire, context)?.into()), context),
            (Wire::Record(_) | Wire::Array(_) | Wire::Map(_), _) => {
                return Err(Fault::bad(format_args!("a nested value cannot become {}", builder.kind)));
            }
            (Wire::Long, _) => return builder.push_int(self.long()?, context),
            _ => return builder.push(&self.scalar(wire)?, context),
        }
        builder.close()
    }

    fn variable_decimal(&mut self, fields: &'a [(String, Wire)]) -> Decoded<Scalar<'a>> {
        if let [(_, scale @ Wire::Int), (_, value)] = fields
            && let (Scalar::Int(scale), Scalar::Bytes(bytes)) = (self.scalar(scale)?, self.scalar(value)?)
        {
            return Ok(Scalar::Decimal(bytes, scale));
        }
        Err(invalid("expected a decimal's scale and value"))
    }
}
