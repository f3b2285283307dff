package bed;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;

/** Gives a Connect worker something to answer about. Its task fails on a record that is not a JSON object. */
public class NullSinkConnector extends SinkConnector {
  private Map<String, String> settings;

  @Override public String version() { return "1"; }
  @Override public void start(Map<String, String> settings) { this.settings = settings; }
  @Override public void stop() {}
  @Override public ConfigDef config() { return new ConfigDef(); }
  @Override public Class<? extends Task> taskClass() { return NullTask.class; }
  @Override public List<Map<String, String>> taskConfigs(int most) { return List.of(settings); }

  public static class NullTask extends SinkTask {
    @Override public String version() { return "1"; }
    @Override public void start(Map<String, String> settings) {}
    @Override public void stop() {}

    @Override
    public void put(Collection<SinkRecord> records) {
      for (SinkRecord record : records) {
        if (!record.value().toString().endsWith("}")) {
          throw new IllegalArgumentException("not a JSON object");
        }
      }
    }
  }
}
