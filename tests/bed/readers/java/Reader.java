import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.BaseTable;
import org.apache.iceberg.Files;
import org.apache.iceberg.MetadataColumns;
import org.apache.iceberg.Schema;
import org.apache.iceberg.StaticTableOperations;
import org.apache.iceberg.Table;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.data.parquet.GenericParquetWriter;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.hadoop.HadoopFileIO;
import org.apache.iceberg.io.CloseableIterable;
import org.apache.iceberg.io.FileAppender;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.parquet.Parquet;
import org.apache.iceberg.util.SnapshotUtil;

/**
 * Reads tables with Iceberg's reference implementation. Each line of input is a JSON request and
 * gets one line in answer. The rows go to a Parquet file, so that they keep their types.
 */
public final class Reader {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final Configuration HADOOP = new Configuration();

  public static void main(String[] arguments) throws IOException {
    var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var answers = new PrintWriter(System.out, true, StandardCharsets.UTF_8);
    System.setOut(System.err); // Keeps what libraries print out of the answers.
    for (String line; (line = requests.readLine()) != null; ) {
      var answer = JSON.createObjectNode();
      try {
        serve(JSON.readTree(line));
      } catch (IOException | RuntimeException failure) {
        var trace = new StringWriter();
        failure.printStackTrace(new PrintWriter(trace));
        answer.put("error", trace.toString());
      }
      answers.println(answer);
    }
  }

  private static void serve(JsonNode request) throws IOException {
    if (request.has("location")) {
      String location = request.get("location").asText();
      var operations = new StaticTableOperations(location, new HadoopFileIO(HADOOP));
      copyRows(new BaseTable(operations, location), request);
      return;
    }
    try (var catalog = new JdbcCatalog()) {
      catalog.setConf(HADOOP);
      // The catalog insists on a warehouse, but only creating a table would use it.
      var properties = Map.of("uri", request.get("uri").asText(), "warehouse", "unused");
      catalog.initialize(request.get("catalog").asText(), properties);
      copyRows(catalog.loadTable(TableIdentifier.parse(request.get("table").asText())), request);
    }
  }

  private static void copyRows(Table table, JsonNode request) throws IOException {
    var scan = IcebergGenerics.read(table);
    Schema schema = table.schema();
    if (request.has("snapshot")) {
      long snapshot = request.get("snapshot").asLong();
      scan = scan.useSnapshot(snapshot);
      schema = SnapshotUtil.schemaFor(table, snapshot);
    }
    if (request.path("lineage").asBoolean()) {
      schema = MetadataColumns.schemaWithRowLineage(schema);
    }
    for (var condition : request.path("where").properties()) {
      Object value = JSON.treeToValue(condition.getValue(), Object.class);
      scan = scan.where(Expressions.equal(condition.getKey(), value));
    }
    try (CloseableIterable<Record> rows = scan.project(schema).build();
        FileAppender<Record> output =
            Parquet.write(Files.localOutput(request.get("output").asText()))
                .schema(schema)
                .createWriterFunc(GenericParquetWriter::create)
                .overwrite()
                .build()) {
      output.addAll(rows);
    }
  }
}
