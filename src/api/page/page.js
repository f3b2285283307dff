// Draws /status. What comes from the server only ever becomes a text node, never markup.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const COLUMNS = ["Table", "State", "Lag", "Rate", "Rows", "Files", "Last commit"];
const UNKNOWN = "–";

const byId = (id) => document.getElementById(id);
let latest = null;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const quiet = (text) => html("div", { class: "quiet" }, text);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function count(number) {
  if (number == null) return UNKNOWN;
  const notation = number >= 1e6 ? "compact" : "standard";
  return number.toLocaleString("en", { notation, maximumFractionDigits: number < 10 || number >= 1e6 ? 1 : 0 });
}

function size(bytes) {
  if (bytes == null) return UNKNOWN;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${count(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

// `points` are [milliseconds, value]. An unknown value leaves a gap.
function chart(kind, points, unit) {
  const [start, end] = [points[0]?.[0] ?? 0, points.at(-1)?.[0] ?? 0];
  const peak = Math.max(0, ...points.map(([, value]) => value ?? 0));
  const runs = [[]];
  for (const [time, value] of points) {
    if (value == null) runs.push([]);
    else runs.at(-1).push([(100 * (time - start)) / (end - start || 1), 30 - (28 * value) / (peak || 1)]);
  }
  const shapes = runs
    .filter((run) => run.length > 1)
    .flatMap((run) => [
      svg("polygon", { class: "area", points: `${run[0][0]},30 ${run.join(" ")} ${run.at(-1)[0]},30` }),
      svg("polyline", { class: "line", points: run.join(" ") }),
    ]);
  const title = svg("title", {}, `At most ${count(peak)} ${unit} in the last ${duration((end - start) / 1000)}`);
  return svg("svg", { class: kind, role: "img", viewBox: "0 0 100 30", preserveAspectRatio: "none" }, title, ...shapes);
}

const trend = (value, note, drawing) => html("div", { class: "trend" }, html("div", {}, value, quiet(note)), drawing);

function lag(table) {
  const note = table.lag == null ? "unknown" : table.lag === 0 ? "caught up" : `for ${duration(table.lag_seconds)}`;
  return trend(count(table.lag), note, chart("lag", table.history, "records behind"));
}

function rate(table) {
  const points = table.history.map(([time, , perSecond]) => [time, perSecond]);
  return trend(count(table.records_per_second), "records/s", chart("rate", points, "records a second"));
}

const fileHealth = (table) =>
  table.file_warning ? html("div", { class: "quiet stuck toned" }, table.file_warning) : quiet("in good shape");

// A stopped table has failed, while a stopped connector was only told to stop.
const toneOf = (table) => (table.state === "stopped" ? "failed" : (table.state ?? ""));
const pill = (text) => html("span", { class: "pill" }, text);

function tableRows(table, connector) {
  const cell = (...children) => html("td", {}, ...children);
  const exists = "history" in table;
  const format = !exists ? "not created yet" : table.mode === "append" ? "append only" : `${table.deletes} deletes`;
  const figures = () => [
    cell(lag(table)),
    cell(rate(table)),
    cell(count(table.rows), quiet(size(table.bytes))),
    cell(`${count(table.data_files)} data, ${count(table.delete_files)} delete`, fileHealth(table)),
    html("td", { title: table.last_commit ?? "" }, table.last_commit ? `${duration(table.freshness_seconds)} ago` : "none"),
  ];
  const state = table.state ?? { running: "starting", failed: "halted" }[connector.state] ?? connector.state;
  return html(
    "tbody",
    { class: toneOf(table), "data-table": table.name },
    html(
      "tr",
      {},
      html("th", { scope: "row", title: table.topics?.join(", ") ?? "" }, table.name, quiet(format)),
      cell(pill(state)),
      ...(exists ? figures() : []),
    ),
    table.last_error && html("tr", {}, html("td", { colspan: COLUMNS.length }, html("p", { class: "error" }, table.last_error))),
  );
}

// Those in trouble come first.
function tablesOf(connector) {
  const planned = connector.not_created.map(({ table, state, error }) => ({ name: table, state, last_error: error }));
  const rank = (table) => ({ stopped: 0, stuck: 1 })[table.state] ?? 2;
  return [...connector.tables, ...planned].sort((a, b) => rank(a) - rank(b) || a.name.localeCompare(b.name));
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

function card(connector) {
  const all = tablesOf(connector);
  const wanted = byId("filter").value.trim().toLowerCase();
  const shown = all.filter((table) => `${connector.name} ${table.name}`.toLowerCase().includes(wanted));
  const head = html("thead", {}, html("tr", {}, ...COLUMNS.map((name) => html("th", { scope: "col" }, name))));
  const waiting = connector.topics.length ? "No table yet. The first records make one." : "No topic has been found yet.";
  return html(
    "section",
    { class: "connector" },
    html(
      "header",
      { class: connector.state },
      html("h2", {}, connector.name),
      pill(connector.state),
      quiet(`${plural(connector.topics.length, "topic")}, ${plural(all.length, "table")}`),
    ),
    connector.error && html("p", { class: "error failed" }, connector.error),
    ...connector.transactions.map(groupLine),
    shown.length
      ? html("div", { class: "scroll" }, html("table", {}, head, ...shown.map((table) => tableRows(table, connector))))
      : html("p", { class: "empty" }, all.length ? "No table matches the filter." : waiting),
  );
}

function tiles(status) {
  const tables = status.connectors.flatMap(tablesOf);
  const known = (field) => tables.map((table) => table[field]).filter((value) => value != null);
  const sum = (field) => (known(field).length ? known(field).reduce((a, b) => a + b) : null);
  const troubled = tables.filter((table) => table.last_error);
  const tone = status.ready ? "running" : troubled.some((table) => table.state === "stopped") ? "failed" : "stuck";
  const verdict = status.ready ? "All well" : troubled.length ? `${troubled.length} in trouble` : "Not ready";
  const longest = Math.max(0, ...known("lag_seconds"));
  const tile = (label, value, note, classes = "") =>
    html("div", { class: "tile" }, quiet(label), html("strong", { class: classes }, value), quiet(note));
  document.title = `${verdict} · Frazil`;
  return [
    tile("Tables", verdict, `${plural(tables.length, "table")}, ${plural(status.connectors.length, "connector")}`, `${tone} toned`),
    tile("Lag", count(sum("lag")), longest ? `records, the oldest for ${duration(longest)}` : "records"),
    tile("Rate", count(sum("records_per_second")), "records a second"),
    tile("Stored", size(sum("bytes")), `in ${plural((sum("data_files") ?? 0) + (sum("delete_files") ?? 0), "file")}`),
    tile("Memory", size(status.memory_bytes), "of this worker"),
  ];
}

function notify(text) {
  byId("notice").hidden = !text;
  byId("notice").textContent = text ?? "";
}

function draw() {
  if (!latest) return;
  const scrolled = [...document.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  const none = html("p", { class: "connector empty" }, "No connectors yet. POST one to /connectors.");
  byId("worker").textContent = `${latest.version} on ${latest.worker}`;
  byId("summary").replaceChildren(...tiles(latest));
  byId("connectors").replaceChildren(...(latest.connectors.length || latest.error ? latest.connectors.map(card) : [none]));
  document.querySelectorAll(".scroll").forEach((box, at) => (box.scrollLeft = scrolled[at] ?? 0));
}

async function refresh() {
  try {
    // The page's own address may hold a user and a password, which fetch refuses.
    const url = new URL("status", location.origin + location.pathname);
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    latest = await response.json();
    document.body.classList.remove("stale");
    notify(latest.error);
    // Drawing again would take away the error that someone is selecting to copy.
    if (!String(getSelection())) draw();
  } catch (error) {
    document.body.classList.add("stale");
    document.title = "No answer · Frazil";
    const since = latest ? ` This is how things stood at ${new Date(latest.now_ms).toLocaleTimeString()}.` : "";
    notify(`The worker does not answer (${error.message}).${since}`);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("filter").addEventListener("input", draw);
refresh();
