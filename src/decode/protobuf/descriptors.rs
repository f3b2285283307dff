//! Compiles the text of a Protobuf schema and its imports.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost_reflect::prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorProto, UninterpretedOption};
use prost_reflect::{FieldDescriptor, FileDescriptor, MessageDescriptor};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};
use regex::Regex;

use crate::change::SchemaText;
use crate::decode::fault::{Decoded, Fault};
use crate::error::excerpt;

const ROOT: &str = "frazil/root.proto";
/// A registry does not list these among a schema's references.
const BUILT_IN: [(&str, &str); 4] = [
    ("confluent/meta.proto", "package confluent;"),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    ("google/type/date.proto", "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }"),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

/// What the descriptors do not keep of the fields, by their names there.
///
/// The compiler refuses `id` beside `_id`, as protoc does and a registry does not, so each field gets a new name.
#[derive(Clone, Default)]
pub struct Fields(HashMap<String, (String, HashMap<String, String>)>);

impl Fields {
    pub fn name<'a>(&'a self, field: &'a FieldDescriptor) -> &'a str {
        self.0.get(field.name()).map_or(field.name(), |(name, _)| name)
    }

    /// One of those in Confluent's option `field_meta`.
    pub fn parameter(&self, field: &FieldDescriptor, name: &str) -> Option<&str> {
        self.0.get(field.name())?.1.get(name).map(String::as_str)
    }

    /// Confluent's converter writes a map as a list of entries, which is the same on the wire.
    pub fn is_map(&self, field: &FieldDescriptor) -> bool {
        let is_entry = |entry: &MessageDescriptor| {
            let has = |number, name| entry.get_field(number).is_some_and(|field| self.name(&field) == name);
            entry.name().ends_with("Entry") && entry.fields().len() == 2 && has(1, "key") && has(2, "value")
        };
        field.is_map() || (field.is_list() && field.kind().as_message().is_some_and(is_entry))
    }

    fn prepare(&mut self, message: &mut DescriptorProto) {
        for field in &mut message.field {
            let options = field.options.take().map(|own| own.uninterpreted_option).unwrap_or_default();
            let name = format!("field{}", self.0.len());
            field.json_name = None;
            self.0.insert(name.clone(), (field.name.replace(name).unwrap_or_default(), parameters(&options)));
        }
        message.options.iter_mut().for_each(|own| own.uninterpreted_option.retain(is_standard));
        for oneof in &mut message.oneof_decl {
            oneof.options = None;
        }
        message.extension.clear();
        message.enum_type.iter_mut().for_each(prepare_enum);
        for nested in &mut message.nested_type {
            self.prepare(nested);
        }
    }

    /// Custom options need files that a registry leaves out, and change nothing on the wire.
    fn parse(&mut self, name: &str, text: &str) -> Result<FileDescriptorProto, protox::Error> {
        let mut file: FileDescriptorProto = File::from_source(name, text)?.into();
        (file.options, file.service, file.extension, file.source_code_info) = Default::default();
        file.enum_type.iter_mut().for_each(prepare_enum);
        for message in &mut file.message_type {
            self.prepare(message);
        }
        Ok(file)
    }
}

fn is_standard(option: &UninterpretedOption) -> bool {
    !option.name.iter().any(|part| part.is_extension)
}

fn prepare_enum(own: &mut EnumDescriptorProto) {
    own.options.iter_mut().for_each(|own| own.uninterpreted_option.retain(is_standard));
    for value in &mut own.value {
        value.options = None;
    }
}

/// The option holds entries like `{ key: "scale", value: "2" }`, in either order.
fn parameters(options: &[UninterpretedOption]) -> HashMap<String, String> {
    static PART: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"\b(key|value)\s*:\s*"([^"]*)""#).expect("the pattern is valid"));
    let entry = |text: &str| {
        let part = |wanted: &str| Some(PART.captures_iter(text).find(|found| &found[1] == wanted)?[2].to_owned());
        part("key").zip(part("value"))
    };
    let ours = options.iter().filter(|own| own.name.first().is_some_and(|part| part.name_part.ends_with("field_meta")));
    ours.flat_map(|option| option.aggregate_value().split('}')).filter_map(entry).collect()
}

struct Parsed(HashMap<String, FileDescriptorProto>);

impl FileResolver for Parsed {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        self.0.get(name).map(|file| file.clone().into()).ok_or_else(|| protox::Error::file_not_found(name))
    }
}

pub fn compile(schema: &SchemaText) -> Decoded<(FileDescriptor, Fields)> {
    let unreadable = |error: protox::Error| {
        Fault::bad(format_args!("it is not a Protobuf schema: {}", excerpt(&error.to_string(), 200)))
    };
    let (mut fields, mut files) = (Fields::default(), HashMap::new());
    let built_in = BUILT_IN.map(|(name, text)| (name.to_owned(), format!("syntax = \"proto3\"; {text}")));
    let root = (ROOT.to_owned(), schema.text.clone());
    for (name, text) in built_in.iter().chain(&schema.references).chain([&root]) {
        files.insert(name.clone(), fields.parse(name, text).map_err(unreadable)?);
    }
    let mut resolver = ChainFileResolver::new();
    resolver.add(GoogleFileResolver::new());
    resolver.add(Parsed(files));
    let pool = protox::Compiler::with_file_resolver(resolver).open_file(ROOT).map_err(unreadable)?.descriptor_pool();
    Ok((pool.get_file_by_name(ROOT).ok_or_else(|| Fault::bad("it is not a Protobuf schema"))?, fields))
}
