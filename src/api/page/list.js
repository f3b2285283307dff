// The first view: totals, the connectors, and the tables of all connectors in one list.
"use strict";

// Drawing more than this every two seconds makes a phone slow. The worst come first, and the filter searches all.
const FIRST_ROWS = 100;
const COLUMNS = ["Table", "State", "Lag", "Rate", "Staleness", "Rows", "Files"];

const addressOf = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;
const fileHealth = (table) =>
  table.file_warning ? html("div", { class: "quiet stuck toned" }, table.file_warning) : quiet("in good shape");

function formatOf(table) {
  // An expected table comes with its topics. Any other may exist, in a catalog or store that does not answer.
  if (!table.created) return table.topics ? "not created yet" : "not loaded yet";
  return table.mode === "append" ? "append only" : `${table.deletes} deletes`;
}

function stateOf(table) {
  const letters = table.dead_letters > 0 && plural(table.dead_letters, "dead letter");
  const marks = [table.mark, letters].filter(Boolean).map((text) => html("div", { class: "mark stuck toned" }, text));
  return [pill(table.stateText), ...marks];
}

function tableRows(table, place, namesConnector) {
  const trend = (value, note, kind) =>
    html("div", { class: "trend" }, html("div", {}, value, quiet(note)), table.created && chart(kind, table.history));
  const ifCreated = (...children) => (table.created ? children : []);
  const cells = [
    stateOf(table),
    [trend(count(table.lag), lagNote(table), "lag")],
    ifCreated(trend(count(table.records_per_second), "records/s", "rate")),
    ifCreated(table.staleness_seconds == null ? quiet("unknown") : duration(table.staleness_seconds)),
    ifCreated(count(table.rows), quiet(size(table.bytes))),
    ifCreated(`${count(table.data_files)} data, ${count(table.delete_files)} delete`, fileHealth(table)),
  ];
  const href = addressOf({ ...place, table: table.name, connector: table.connector });
  const link = html("a", { href, title: table.topics?.join(", ") ?? "" }, ...breakable(table.name));
  const note = quiet(namesConnector ? `${table.connector}, ${formatOf(table)}` : formatOf(table));
  return html(
    "tbody",
    { class: table.tone, "data-table": table.name, "data-key": JSON.stringify([table.connector, table.name]) },
    html(
      "tr",
      {},
      html("th", { scope: "row" }, link, note),
      ...cells.map((children, at) => html("td", { "data-label": COLUMNS[at + 1] }, ...children)),
    ),
    table.last_error && html("tr", {}, html("td", { colspan: COLUMNS.length }, html("p", { class: "error" }, table.last_error))),
  );
}

function groupLine(group) {
  const point = group.point == null ? "no point yet" : `point ${group.point}${group.complete ? "" : " (incomplete)"}`;
  const source = group.source_time ? `, the source as of ${group.source_time}` : "";
  const position = group.source_position ? ` (${group.source_position})` : "";
  const waiting = group.waiting_for;
  return html(
    "div",
    { class: "group", "data-group": group.group },
    html("strong", {}, group.group),
    `: ${point}${source}${position}`,
    waiting && html("div", { class: waiting.overdue ? "stuck toned" : "quiet" }, `Waiting: ${waiting.message}`),
  );
}

const troubleLines = (connector) => troublesOf(connector).map(([tone, , text]) => html("p", { class: `error ${tone}` }, text));

function connectorCard(connector, tables) {
  const own = tables.filter((table) => table.connector === connector.name);
  const tone = troublesOf(connector)[0]?.[0] ?? connector.state;
  return html(
    "section",
    { class: "card connector", "data-key": connector.name },
    html(
      "header",
      { class: tone },
      html("h2", {}, ...breakable(connector.name)),
      pill(connector.state),
      quiet(`${plural(connector.topics.length, "topic")}, ${plural(own.length, "table")}`),
    ),
    ...troubleLines(connector),
    ...connector.transactions.map(groupLine),
  );
}

function totals(status, tables, [tone, verdict]) {
  const known = (field) => tables.map((table) => table[field]).filter((value) => value != null);
  const sum = (field) => (known(field).length ? known(field).reduce((a, b) => a + b) : null);
  const most = (field) => (known(field).length ? known(field).reduce((a, b) => Math.max(a, b)) : null);
  const extent = `${plural(tables.length, "table")}, ${plural(status.connectors.length, "connector")}`;
  const longest = most("lag_seconds");
  return html(
    "section",
    { id: "summary", class: "tiles", "aria-label": "Summary", "data-key": "summary" },
    tile("Tables", html("span", { class: `${tone} toned` }, verdict), quiet(extent)),
    tile("Lag", count(sum("lag")), quiet(longest ? `records, the oldest for ${duration(longest)}` : "records")),
    tile("Staleness", duration(most("staleness_seconds")), quiet("of the stalest table")),
    tile("Rate", count(sum("records_per_second")), quiet("records a second")),
    tile("Stored", size(sum("bytes")), quiet(`in ${plural((sum("data_files") ?? 0) + (sum("delete_files") ?? 0), "file")}`)),
    tile("Memory", size(status.memory_bytes), quiet("of this worker")),
  );
}

function tableList(status, tables, place) {
  const wanted = (place.filter ?? "").trim().toLowerCase();
  const names = (table) => [table.connector, table.name, ...(table.topics ?? [])].join(" ").toLowerCase();
  const matching = tables.filter((table) => names(table).includes(wanted)).sort(worstFirst);
  const shown = place.all ? matching : matching.slice(0, FIRST_ROWS);
  const head = html("thead", {}, html("tr", {}, ...COLUMNS.map((name) => html("th", { scope: "col" }, name))));
  const rows = shown.map((table) => tableRows(table, place, status.connectors.length > 1));
  const none = tables.length ? "No table matches the filter." : "No table yet. The first records make one.";
  const more = html("a", { href: addressOf({ ...place, all: "1" }) }, `Show all ${plural(matching.length, "table")}`);
  return html(
    "section",
    { class: "card", "aria-label": "Tables", "data-key": "tables" },
    rows.length ? html("table", { class: "list" }, head, ...rows) : html("p", { class: "empty" }, none),
    shown.length < matching.length && html("p", { class: "empty" }, more),
  );
}

function listView(status, tables, verdict, place) {
  const summary = totals(status, tables, verdict);
  if (!status.connectors.length) {
    return [summary, !status.error && html("p", { class: "card empty" }, "No connectors yet. POST one to /connectors.")];
  }
  // Sixty healthy connectors must not push a table that has failed off the screen.
  const isNotable = (connector) =>
    status.connectors.length === 1 || troublesOf(connector).length || connector.transactions.some((own) => own.waiting_for?.overdue);
  const cards = (notable) =>
    status.connectors.filter((own) => Boolean(isNotable(own)) === notable).map((own) => connectorCard(own, tables));
  return [summary, ...cards(true), tableList(status, tables, place), ...cards(false)];
}
