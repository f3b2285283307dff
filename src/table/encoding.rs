//! How each column of a Parquet file is encoded and compressed.

use arrow::datatypes::{DataType, Field};
use iceberg::spec::DataContentType;
use parquet::basic::{BrotliLevel, Compression, Encoding, GzipLevel, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;

use super::Table;
use super::profile::CHANGELOG_OF;

fn path_of(field: &Field) -> ColumnPath {
    ColumnPath::new(vec![field.name().clone()])
}

/// Small pages keep the look-up of one row cheap. A dictionary pays on text with few values, and is given up early on
/// other text.
pub fn usual_properties(fields: &[Field]) -> WriterPropertiesBuilder {
    let builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_data_page_size_limit(256 << 10)
        .set_dictionary_enabled(false)
        .set_dictionary_page_size_limit(32 << 10)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    let texts = fields.iter().filter(|field| *field.data_type() == DataType::Utf8);
    texts.fold(builder, |builder, field| builder.set_column_dictionary_enabled(path_of(field), true))
}

fn compression(table: &Table) -> Compression {
    let level: Option<u32> = table.property("write.parquet.compression-level");
    match table.property::<String>("write.parquet.compression-codec").as_deref() {
        Some("uncompressed" | "none") => Compression::UNCOMPRESSED,
        Some("snappy") => Compression::SNAPPY,
        Some("lz4" | "lz4_raw") => Compression::LZ4_RAW,
        Some("gzip") => Compression::GZIP(level.and_then(|level| GzipLevel::try_new(level).ok()).unwrap_or_default()),
        Some("brotli") => {
            Compression::BROTLI(level.and_then(|level| BrotliLevel::try_new(level).ok()).unwrap_or_default())
        }
        _ => {
            Compression::ZSTD(level.and_then(|level| ZstdLevel::try_new(level.cast_signed()).ok()).unwrap_or_default())
        }
    }
}

/// Delta encodings save most of the compression time, but not every engine reads them, so only a changelog has them.
fn for_changelog(mut builder: WriterPropertiesBuilder, table: &Table, field: &Field) -> WriterPropertiesBuilder {
    // Text and binary columns keep their statistics, which hold the unencoded size that a read's memory is estimated
    // from.
    let has_bounds = table.property::<String>(&format!("write.metadata.metrics.column.{}", field.name())).is_some();
    if field.data_type().is_primitive() && !has_bounds {
        builder = builder.set_column_statistics_enabled(path_of(field), EnabledStatistics::None);
    }
    match field.data_type() {
        DataType::Int32
        | DataType::Int64
        | DataType::Date32
        | DataType::Timestamp(..)
        | DataType::Decimal128(2..=18, _) => builder.set_column_encoding(path_of(field), Encoding::DELTA_BINARY_PACKED),
        DataType::Binary => builder.set_column_encoding(path_of(field), Encoding::DELTA_BYTE_ARRAY),
        _ => builder,
    }
}

/// A changelog's columns that `is_shared` picks are encoded as the main table's are, which can then copy their chunks.
pub fn writer_properties(
    table: &Table,
    fields: &[Field],
    content: DataContentType,
    is_shared: impl Fn(&str) -> bool,
) -> WriterProperties {
    let mut builder = usual_properties(fields)
        .set_compression(compression(table))
        .set_statistics_truncate_length((content != DataContentType::PositionDeletes).then_some(256));
    if let Some(bytes) = table.property("write.parquet.page-size-bytes") {
        builder = builder.set_data_page_size_limit(bytes);
    }
    for field in fields {
        if table.metadata().properties().contains_key(CHANGELOG_OF) && !is_shared(field.name()) {
            builder = for_changelog(builder, table, field);
        }
        let flag = |name: &str| table.property::<bool>(&format!("write.parquet.{name}.column.{}", field.name()));
        if flag("bloom-filter-enabled") == Some(true) {
            builder = builder.set_column_bloom_filter_enabled(path_of(field), true);
        }
    }
    builder.build()
}
