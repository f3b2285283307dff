import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.DataFile;
import org.apache.iceberg.FileFormat;
import org.apache.iceberg.Files;
import org.apache.iceberg.Schema;
import org.apache.iceberg.Table;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.data.GenericRecord;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.data.parquet.GenericParquetReaders;
import org.apache.iceberg.data.parquet.GenericParquetWriter;
import org.apache.iceberg.deletes.BaseDVFileWriter;
import org.apache.iceberg.deletes.PositionDelete;
import org.apache.iceberg.io.OutputFile;
import org.apache.iceberg.io.OutputFileFactory;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.parquet.Parquet;

/**
 * Fills an unpartitioned table as another sink would have, with Iceberg's own writers: it appends
 * the given rows, deletes those with an even id, and appends the rows again.
 *
 * <p>Arguments: a SQLite catalog's file, a table, a Parquet file with its field ids, a format.
 */
public final class Writer {
  private final Table table;
  private final List<Record> rows = new ArrayList<>();

  private Writer(Table table, String source) throws IOException {
    this.table = table;
    try (var records =
        Parquet.read(Files.localInput(source))
            .project(table.schema())
            .createReaderFunc(type -> GenericParquetReaders.buildReader(table.schema(), type))
            .<Record>build()) {
      records.forEach(rows::add);
    }
  }

  public static void main(String[] arguments) throws IOException {
    try (var catalog = new JdbcCatalog()) {
      catalog.setConf(new Configuration());
      catalog.initialize("frazil", Map.of("uri", "jdbc:sqlite:" + arguments[0], "warehouse", "unused"));
      var writer = new Writer(catalog.loadTable(TableIdentifier.parse(arguments[1])), arguments[2]);
      if (arguments[3].equals("vector")) {
        writer.table.updateProperties().set("format-version", "3").commit();
      }
      DataFile first = writer.append();
      switch (arguments[3]) {
        case "equality" -> writer.deleteByKey();
        case "position" -> writer.deleteByPosition(first);
        case "vector" -> writer.deleteByVector(first);
        default -> throw new IllegalArgumentException(arguments[3]);
      }
      writer.append();
    }
  }

  private DataFile append() throws IOException {
    var writer =
        Parquet.writeData(newFile())
            .forTable(table)
            .createWriterFunc(GenericParquetWriter::create)
            .<Record>build();
    try (writer) {
      writer.write(rows);
    }
    table.newAppend().appendFile(writer.toDataFile()).commit();
    return writer.toDataFile();
  }

  private void deleteByKey() throws IOException {
    Schema key = table.schema().select("id");
    var writer =
        Parquet.writeDeletes(newFile())
            .forTable(table)
            .rowSchema(key)
            .equalityFieldIds(key.findField("id").fieldId())
            .createWriterFunc(GenericParquetWriter::create)
            .<Record>buildEqualityWriter();
    try (writer) {
      for (int position : doomed()) {
        writer.write(GenericRecord.create(key).copy("id", rows.get(position).getField("id")));
      }
    }
    table.newRowDelta().addDeletes(writer.toDeleteFile()).commit();
  }

  private void deleteByPosition(DataFile file) throws IOException {
    var writer = Parquet.writeDeletes(newFile()).withSpec(table.spec()).<Record>buildPositionWriter();
    try (writer) {
      for (int position : doomed()) {
        writer.write(PositionDelete.<Record>create().set(file.location(), position));
      }
    }
    table.newRowDelta().addDeletes(writer.toDeleteFile()).commit();
  }

  private void deleteByVector(DataFile file) throws IOException {
    var files = OutputFileFactory.builderFor(table, 0, 0).format(FileFormat.PUFFIN).build();
    var writer = new BaseDVFileWriter(files, path -> null);
    try (writer) {
      for (int position : doomed()) {
        writer.delete(file.location(), position, table.spec(), null);
      }
    }
    table.newRowDelta().addDeletes(writer.result().deleteFiles().get(0)).commit();
  }

  private List<Integer> doomed() {
    var positions = new ArrayList<Integer>();
    for (int position = 0; position < rows.size(); position++) {
      if ((Long) rows.get(position).getField("id") % 2 == 0) {
        positions.add(position);
      }
    }
    return positions;
  }

  private OutputFile newFile() {
    String name = UUID.randomUUID() + ".parquet";
    return table.io().newOutputFile(table.locationProvider().newDataLocation(name));
  }
}
