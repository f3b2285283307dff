// In Iceberg's own package, to use the JSON mapper of its REST client.
package org.apache.iceberg.rest;

import com.fasterxml.jackson.core.JacksonException;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import org.apache.iceberg.BaseTable;
import org.apache.iceberg.catalog.Namespace;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.exceptions.AlreadyExistsException;
import org.apache.iceberg.exceptions.CommitFailedException;
import org.apache.iceberg.exceptions.NamespaceNotEmptyException;
import org.apache.iceberg.exceptions.NoSuchNamespaceException;
import org.apache.iceberg.exceptions.NoSuchTableException;
import org.apache.iceberg.exceptions.ValidationException;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.requests.CommitTransactionRequest;
import org.apache.iceberg.rest.requests.CreateNamespaceRequest;
import org.apache.iceberg.rest.requests.CreateTableRequest;
import org.apache.iceberg.rest.requests.RegisterTableRequest;
import org.apache.iceberg.rest.requests.UpdateTableRequest;
import org.apache.iceberg.rest.responses.ConfigResponse;
import org.apache.iceberg.rest.responses.ErrorResponse;

/**
 * The REST routes around Iceberg's CatalogHandlers, which parse, check and commit. Each warehouse
 * name is a JdbcCatalog of its own, and the prefix of its routes.
 *
 * <p>Arguments: host, port, then the catalogs' properties as NAME=VALUE.
 */
public final class RestCatalog {
  private static final ObjectMapper JSON = RESTObjectMapper.mapper();
  private static final Map<String, String> PROPERTIES = new HashMap<>();
  private static final Map<String, JdbcCatalog> CATALOGS = new ConcurrentHashMap<>();

  public static void main(String[] arguments) throws IOException {
    for (String argument : List.of(arguments).subList(2, arguments.length)) {
      String[] pair = argument.split("=", 2);
      PROPERTIES.put(pair[0], pair[1]);
    }
    System.setProperty("sun.net.httpserver.nodelay", "true");
    var address = new InetSocketAddress(arguments[0], Integer.parseInt(arguments[1]));
    var server = HttpServer.create(address, 128);
    server.createContext("/v1/", RestCatalog::serve);
    server.setExecutor(Executors.newCachedThreadPool());
    server.start();
  }

  private static void serve(HttpExchange exchange) throws IOException {
    Object content;
    int status;
    try {
      content = route(exchange);
      status = content == null ? 204 : 200;
    } catch (IOException | RuntimeException failure) {
      status = status(failure);
      if (status == 400 || status == 500) {
        failure.printStackTrace();
      }
      content =
          ErrorResponse.builder()
              .responseCode(status)
              .withType(failure.getClass().getSimpleName())
              .withMessage(String.valueOf(failure.getMessage()))
              .build();
    }
    try (exchange) {
      if (content == null || exchange.getRequestMethod().equals("HEAD")) {
        exchange.sendResponseHeaders(status, -1);
        return;
      }
      byte[] body = JSON.writeValueAsBytes(content);
      exchange.getResponseHeaders().set("Content-Type", "application/json");
      exchange.sendResponseHeaders(status, body.length);
      exchange.getResponseBody().write(body);
    }
  }

  private static int status(Exception failure) {
    if (failure instanceof NoSuchNamespaceException || failure instanceof NoSuchTableException) {
      return 404;
    }
    if (failure instanceof CommitFailedException
        || failure instanceof AlreadyExistsException
        || failure instanceof NamespaceNotEmptyException) {
      return 409;
    }
    if (failure instanceof UnsupportedOperationException) {
      return 406;
    }
    boolean invalid =
        failure instanceof IllegalArgumentException
            || failure instanceof ValidationException
            || failure instanceof JacksonException;
    return invalid ? 400 : 500;
  }

  private static Object route(HttpExchange exchange) throws IOException {
    var uri = exchange.getRequestURI();
    String text = uri.getRawQuery() == null ? "" : uri.getRawQuery();
    var query = new HashMap<String, String>();
    for (String[] pair : Arrays.stream(text.split("&")).map(p -> p.split("=", 2)).toList()) {
      query.put(pair[0], pair.length == 2 ? RESTUtil.decodeString(pair[1]) : "");
    }
    // As in /v1/{prefix}/namespaces/{namespace}/tables/{table}.
    String[] path = uri.getRawPath().substring("/v1/".length()).split("/");
    if (path[0].equals("config")) {
      return ConfigResponse.builder().withOverride("prefix", query.get("warehouse")).build();
    }
    JdbcCatalog catalog = CATALOGS.computeIfAbsent(path[0], RestCatalog::open);
    Namespace namespace = path.length > 2 ? namespace(RESTUtil.decodeString(path[2])) : null;
    TableIdentifier table =
        path.length > 4 ? TableIdentifier.of(namespace, RESTUtil.decodeString(path[4])) : null;
    var route = new StringBuilder(exchange.getRequestMethod()).append(' ');
    for (int step = 1; step < path.length; step++) {
      route.append('/').append(step % 2 == 1 ? path[step] : "*");
    }
    switch (route.toString()) {
      case "GET /namespaces":
        return CatalogHandlers.listNamespaces(catalog, namespace(query.getOrDefault("parent", "")));
      case "POST /namespaces":
        // JdbcCatalog answers the loser of this race with an SQL error.
        synchronized (catalog) {
          return CatalogHandlers.createNamespace(catalog, body(exchange, CreateNamespaceRequest.class));
        }
      case "POST /transactions/*":
        commitTransaction(catalog, body(exchange, CommitTransactionRequest.class));
        return null;
      case "GET /namespaces/*":
        return CatalogHandlers.loadNamespace(catalog, namespace);
      case "HEAD /namespaces/*":
        CatalogHandlers.namespaceExists(catalog, namespace);
        return null;
      case "DELETE /namespaces/*":
        CatalogHandlers.dropNamespace(catalog, namespace);
        return null;
      case "GET /namespaces/*/tables":
        return CatalogHandlers.listTables(catalog, namespace);
      case "POST /namespaces/*/tables":
        var creation = body(exchange, CreateTableRequest.class);
        return creation.stageCreate()
            ? CatalogHandlers.stageTableCreate(catalog, namespace, creation)
            : CatalogHandlers.createTable(catalog, namespace, creation);
      case "POST /namespaces/*/register":
        return CatalogHandlers.registerTable(catalog, namespace, body(exchange, RegisterTableRequest.class));
      case "GET /namespaces/*/tables/*":
        return CatalogHandlers.loadTable(catalog, table, RESTCatalogProperties.SnapshotMode.ALL);
      case "HEAD /namespaces/*/tables/*":
        CatalogHandlers.tableExists(catalog, table);
        return null;
      case "POST /namespaces/*/tables/*":
        return CatalogHandlers.updateTable(catalog, table, body(exchange, UpdateTableRequest.class));
      case "DELETE /namespaces/*/tables/*":
        if (Boolean.parseBoolean(query.get("purgeRequested"))) {
          CatalogHandlers.purgeTable(catalog, table);
        } else {
          CatalogHandlers.dropTable(catalog, table);
        }
        return null;
      default:
        throw new IllegalArgumentException("No such route: " + route);
    }
  }

  /** JdbcCatalog commits one table at a time, so all requirements are checked first. */
  private static void commitTransaction(JdbcCatalog catalog, CommitTransactionRequest request) {
    synchronized (catalog) {
      for (UpdateTableRequest change : request.tableChanges()) {
        var metadata = ((BaseTable) catalog.loadTable(change.identifier())).operations().current();
        change.requirements().forEach(requirement -> requirement.validate(metadata));
      }
      request.tableChanges().forEach(change -> CatalogHandlers.updateTable(catalog, change.identifier(), change));
    }
  }

  private static Namespace namespace(String levels) {
    return levels.isEmpty() ? Namespace.empty() : Namespace.of(levels.split("\u001f"));
  }

  private static <T extends RESTRequest> T body(HttpExchange exchange, Class<T> type)
      throws IOException {
    T request = JSON.readValue(exchange.getRequestBody(), type);
    request.validate();
    return request;
  }

  private static JdbcCatalog open(String name) {
    var properties = new HashMap<>(PROPERTIES);
    properties.replaceAll((key, value) -> value.replace("{name}", name));
    var catalog = new JdbcCatalog();
    catalog.initialize(name, properties);
    return catalog;
  }
}
