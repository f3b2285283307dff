//! Writes an Avro value as the JSON that decodes to the same columns under the same schema.

use super::field::quoted;
use super::value::{double_json, float_json};
use crate::change::ColumnType;
use crate::change::time::Unit;
use crate::decode::avro::Input;
use crate::decode::builder::{Builder, Values};
use crate::decode::context::Context;
use crate::decode::fault::{Decoded, Fault};
use crate::decode::scalar::{Meaning, Scalar};
use crate::decode::shape::Shape;
use crate::decode::wire::Wire;

/// `bytes` is the size of the message. `like_connect` says that a UUID of 16 bytes is stored as bytes.
pub fn to_json<'a>(
    wire: &'a Wire,
    mut input: Input<'a>,
    shape: &Shape,
    bytes: usize,
    like_connect: bool,
) -> Decoded<String> {
    // JSON repeats each field's name, which Avro has only in its schema.
    let mut writer = Writer { text: String::new(), context: Context::new(None, 4 * bytes), like_connect };
    writer.value(&mut input, wire, shape)?;
    input.end().map(|()| writer.text)
}

struct Writer {
    text: String,
    context: Context<'static>,
    like_connect: bool,
}

fn mismatch() -> Fault {
    Fault::bad("invalid Avro: a value does not match its type")
}

impl Writer {
    fn push(&mut self, text: &str) -> Decoded<()> {
        self.context.charge(text.len())?;
        self.text.push_str(text);
        Ok(())
    }

    /// Begins an element of an array, or a member of an object.
    fn separate(&mut self) -> Decoded<()> {
        if self.text.ends_with(['[', '{']) { Ok(()) } else { self.push(",") }
    }

    fn member<'a>(&mut self, name: &str, input: &mut Input<'a>, wire: &'a Wire, shape: &Shape) -> Decoded<()> {
        self.separate()?;
        self.push(&quoted(name))?;
        self.push(":")?;
        self.value(input, wire, shape)
    }

    fn value<'a>(&mut self, input: &mut Input<'a>, wire: &'a Wire, shape: &Shape) -> Decoded<()> {
        let on_wire: &Shape = if let Shape::Either { sinks, .. } = shape { sinks } else { shape };
        match (wire, on_wire) {
            (Wire::Union(branches), _) => {
                let branch = input.resolve(wire)?;
                let mut members = branches.iter().filter(|own| !matches!(own, Wire::Null));
                if matches!(branch, Wire::Null) || members.clone().count() == 1 {
                    return self.value(input, branch, shape);
                }
                // A union of several types is a struct with a field for each.
                let place = members.position(|own| std::ptr::eq(own, branch));
                let (name, shape) = place.and_then(|place| shape.fields().get(place)).ok_or_else(mismatch)?;
                self.push("{")?;
                self.member(name, input, branch, shape)?;
                self.push("}")
            }
            (Wire::Record(wires), Shape::Struct(fields)) => {
                self.push("{")?;
                for ((_, wire), (name, shape)) in wires.iter().zip(fields) {
                    self.member(name, input, wire, shape)?;
                }
                self.push("}")
            }
            (Wire::Map(wire), Shape::Map(_, shape)) => {
                self.push("{")?;
                input.items(|input| {
                    let name = input.scalar(&Wire::String)?;
                    self.member(&name.as_text(false).unwrap_or_default(), input, wire, shape)
                })?;
                self.push("}")
            }
            (Wire::Array(element), Shape::List(_) | Shape::Map(..)) => {
                self.push("[")?;
                input.items(|input| self.element(input, element, on_wire))?;
                self.push("]")
            }
            (Wire::Record(_) | Wire::Map(_) | Wire::Array(_), _) => Err(mismatch()),
            (Wire::Recursive(_), _) => {
                // The decoder stores a record inside itself as text.
                let mut builder = Builder::for_kind(&ColumnType::String, Unit::Micros, false);
                input.read(wire, &mut builder, &mut self.context)?;
                let Values::Bytes(_, bytes) = &builder.values else { return Err(mismatch()) };
                self.push(&quoted(&String::from_utf8_lossy(bytes)))
            }
            _ => {
                let mut scalar = input.scalar(wire)?;
                if !self.like_connect && matches!(shape.ours(), Shape::Scalar(Meaning::Uuid, _)) {
                    scalar = Meaning::Uuid.apply(&scalar).unwrap_or(scalar);
                }
                self.push(&scalar_json(&scalar))
            }
        }
    }

    /// A map whose keys are not strings is an array of pairs.
    fn element<'a>(&mut self, input: &mut Input<'a>, wire: &'a Wire, container: &Shape) -> Decoded<()> {
        self.separate()?;
        match (wire, container) {
            (_, Shape::List(shape)) => self.value(input, wire, shape),
            (Wire::Record(entry), Shape::Map(key, value)) => {
                self.push("[")?;
                for ((_, wire), shape) in entry.iter().zip([key, value]) {
                    self.separate()?;
                    self.value(input, wire, shape)?;
                }
                self.push("]")
            }
            _ => Err(mismatch()),
        }
    }
}

fn scalar_json(scalar: &Scalar<'_>) -> String {
    match scalar {
        Scalar::Null => "null".to_owned(),
        Scalar::Bool(flag) => flag.to_string(),
        Scalar::Int(number) => number.to_string(),
        Scalar::Float(number) => float_json(*number),
        Scalar::Double(number) => double_json(*number),
        other => quoted(&other.as_text(false).unwrap_or_default()),
    }
}
