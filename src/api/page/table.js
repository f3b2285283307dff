// One table's own view, from /tables/NAME.
"use strict";

const part = (title, ...children) =>
  html("section", { class: "card part", "aria-label": title, "data-key": title }, html("h3", {}, title), ...children);

// A table that is wider than a phone scrolls in its box, which the keyboard can reach.
function grid(columns, rows, none) {
  if (!rows.length) return quiet(none);
  const head = html("tr", {}, ...columns.map((name) => html("th", { scope: "col" }, name)));
  const line = (cells) => html("tr", { "data-key": cells[0] }, ...cells.map((cell) => html("td", {}, cell)));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.map(line)));
  return html("div", { class: "scroll", tabindex: "0" }, table);
}

function partitions(table) {
  const topics = [...new Set(table.partitions.map(({ topic }) => topic))];
  const ofTopic = (topic) => {
    const own = table.partitions.filter((partition) => partition.topic === topic);
    const rows = own.map(({ partition, offset, end, lag }) => [String(partition), count(offset), count(end), count(lag)]);
    return [html("h4", {}, ...breakable(topic)), grid(["Partition", "Table's offset", "Kafka's end", "Lag"], rows)];
  };
  return part("Partitions", ...(topics.length ? topics.flatMap(ofTopic) : [quiet("None is known yet.")]));
}

function deadLetters(table) {
  if (table.dead_letters == null) return quiet("Not known. They go to a topic, or their table cannot be read.");
  if (!table.dead_letters) return quiet("None.");
  const command = (verb) => html("code", {}, `frazil dead-letters ${verb} `, ...breakable(table.name));
  return html(
    "p",
    {},
    html("strong", { class: "stuck toned" }, plural(table.dead_letters, "dead letter")),
    " from its topics. ",
    command("list"),
    " shows their causes, and ",
    command("replay"),
    " tries them again.",
  );
}

function dropped(table) {
  const changes = [
    ["Since its start: left out by its filter", table.dropped.filtered],
    ["Since its start: sent twice by the connector", table.dropped.replayed],
  ].flatMap(([what, total]) => (total ? [[what, count(total)]] : []));
  const losses = Object.entries(table.losses ?? {}).map(([cause, total]) => [`Accepted losses: ${cause}`, count(total)]);
  const warnings = Object.entries(table.warnings).map(([warning, total]) => [`Since its start: ${warning}`, count(total)]);
  return part("Dropped events", grid(["What", "Count"], [...changes, ...losses, ...warnings], "None has been counted."));
}

function stored(table) {
  const commits = table.commits.map((commit) => [
    commit.snapshot_id,
    moment(commit.time),
    commit.operation,
    ...[commit.added_rows, commit.added_deletes, commit.rows].map(count),
  ]);
  const changes = table.schema_changes.map((change) => [
    String(change.schema_id),
    change.changes.join("; ") || "The key, a comment or the order of columns changed",
    moment(change.first_commit),
  ]);
  const files = [
    ["Rows", count(table.rows)],
    ["Size", size(table.bytes)],
    ["Data files", count(table.data_files)],
    ["Delete files", count(table.delete_files)],
    ["Deletes that readers apply", count(table.pending_deletes)],
  ];
  const commitColumns = ["Snapshot", "Time", "Operation", "Rows written", "Deletes written", "Rows after"];
  return [
    part("Files and deletes", grid(["What", "Now"], files), fileHealth(table), quiet(...breakable(table.metadata_location))),
    part("Schema changes", grid(["Schema", "Change", "First seen"], changes, "None.")),
    part("Recent commits", grid(commitColumns, commits, "None yet.")),
  ];
}

function plots(table) {
  const plot = (label, value, kind) => tile(label, value, chart(kind, table.history), quiet(series(kind, table.history).caption));
  return html(
    "section",
    { class: "tiles", "aria-label": "Plots", "data-key": "plots" },
    plot("Lag", count(table.lag), "lag"),
    plot("Staleness", duration(table.staleness_seconds), "staleness"),
    plot("Rate", count(table.records_per_second), "rate"),
  );
}

// An error that still lasts is under "What is wrong".
function pastError(table) {
  if (table.last_error || !table.latest_error) return null;
  const { time, state, cause, message } = table.latest_error;
  return part(
    "Last error",
    html("p", {}, `The table was ${state} at `, moment(time), ", and no longer is."),
    html("p", { class: "error" }, message),
    html("p", { class: "remedy" }, `If it comes back: ${remedyOf({ ...table, state, cause })}`),
  );
}

// `answer` is the route's, which may be an error, and is null until it has come.
function tableView(status, answer, place) {
  const back = html("nav", {}, html("a", { href: addressOf({ filter: place.filter, all: place.all }) }, "All tables"));
  const heading = (tone, ...rest) =>
    html("header", { class: tone }, html("h2", { id: "title", tabindex: "-1" }, ...breakable(place.table)), ...rest);
  const connector = status.connectors.find(({ name }) => name === answer?.connector);
  if (!connector) return [back, heading(""), html("p", { class: "card empty" }, answer?.message ?? "Loading…")];
  const table = assessed(answer, connector);
  const remedy = remedyOf(table);
  const problem = [table.last_error && html("p", { class: `error ${table.tone}` }, table.last_error), ...troubleLines(connector)];
  return [
    back,
    heading(table.tone, ...stateOf(table), quiet(`${table.connector}, ${formatOf(table)}`)),
    (remedy || problem.some(Boolean)) && part("What is wrong", ...problem, remedy && html("p", { class: "remedy" }, remedy)),
    pastError(table),
    table.created && plots(table),
    partitions(table),
    part("Dead letters", deadLetters(table)),
    dropped(table),
    ...(table.created ? stored(table) : []),
  ];
}
