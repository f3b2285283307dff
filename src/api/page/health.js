// Decides what needs attention, and in which order. It draws nothing.
"use strict";

const STALE_SECONDS = 15 * 60;
const NAME_ORDER = new Intl.Collator("en", { numeric: true });

// The worst first. `tone` is a class of the style sheet.
const CONDITIONS = [
  { name: "stopped", tone: "failed", holds: (table) => table.state === "stopped" },
  { name: "stuck", tone: "stuck", holds: (table) => table.state === "stuck" },
  { name: "behind", tone: "stuck", holds: (table) => table.behind },
  { name: "stale", tone: "stuck", holds: (table) => table.staleness_seconds >= STALE_SECONDS },
  { name: "dead letters", tone: "stuck", holds: (table) => table.dead_letters > 0 },
  { name: "paused", tone: "", holds: (table) => table.state === "paused" },
  { name: "waiting", tone: "", holds: (table) => !table.created && table.lag > 0 },
  { name: "idle", tone: "", holds: (table) => table.state !== "running" },
  { name: "well", tone: "running", holds: () => true },
];

// A stopped table has failed, while a stopped connector was only told to stop.
function assessed(table, connector) {
  const rank = CONDITIONS.findIndex(({ holds }) => holds(table));
  const { name: condition, tone } = CONDITIONS[rank];
  const state = table.state ?? { running: "starting", failed: "halted" }[connector.state] ?? connector.state;
  const mark = ["behind", "stale"].includes(condition) ? condition : null;
  return { ...table, connector: connector.name, rank, condition, tone, mark, stateText: state };
}

function tablesOf(connector) {
  const tables = new Map((connector.expected_tables ?? []).map((table) => [table.name, table]));
  for (const { table: name, state, error } of connector.not_created) {
    tables.set(name, { ...tables.get(name), name, state, last_error: error });
  }
  for (const table of connector.tables) tables.set(table.name, { ...table, created: true });
  return [...tables.values()].map((table) => assessed(table, connector));
}

function worstFirst(a, b) {
  // Lags change with each refresh, so they order only the tables that are behind.
  const longerBehind = a.condition === "behind" ? b.lag_seconds - a.lag_seconds : 0;
  return a.rank - b.rank || longerBehind || NAME_ORDER.compare(a.name, b.name);
}

// What is wrong with a connector apart from its tables, as [tone, summary, text].
function troublesOf(connector) {
  const missing = connector.missing_topics ?? [];
  const hasNoTopic = connector.state === "running" && !connector.topics.length && !missing.length && !connector.error;
  return [
    connector.error && ["failed", "Connector in trouble", connector.error],
    connector.reload_error && ["stuck", "Settings not loaded", connector.reload_error],
    missing.length && [
      "stuck",
      "Topic not found",
      `Kafka has no topic for ${missing.join(", ")}. Check the spelling, and that this client may describe it.`,
    ],
    hasNoTopic && ["stuck", "Topic not found", "No topic has been found yet."],
  ].filter(Boolean);
}

// The page's headline, as [tone, text].
function verdictOf(status, tables) {
  const having = (...conditions) => tables.filter((table) => conditions.includes(table.condition)).length;
  const troubled = having("stopped", "stuck");
  if (troubled) return [having("stopped") ? "failed" : "stuck", `${count(troubled)} in trouble`];
  const troubles = status.connectors.flatMap(troublesOf);
  if (troubles.length) return troubles.find(([tone]) => tone === "failed") ?? troubles[0];
  if (!status.ready) return ["stuck", "Not ready"];
  for (const [condition, text] of [["behind", "behind"], ["stale", "stale"], ["dead letters", "with dead letters"]]) {
    if (having(condition)) return ["stuck", `${count(having(condition))} ${text}`];
  }
  const paused = tables.filter((table) => ["paused", "stopped"].includes(table.stateText)).length;
  return paused ? ["", `${count(paused)} paused`] : ["running", "All well"];
}

// An error's own text names its cause and what to change. This says what happens next.
function remedyOf(table) {
  if (table.state === "stuck") return "Frazil keeps trying, and goes on by itself once the cause is gone.";
  if (table.state === "stopped" && table.cause) {
    return `The main table waits (${table.cause}), while the changelog still takes new changes. Do as the message says.`;
  }
  if (table.state === "stopped") {
    const restart = `POST /connectors/${encodeURIComponent(table.connector)}/restart?includeTasks=true`;
    return `Mend the cause. Then reload the settings, restart the worker, or send ${restart}. The table goes on from its stored offsets.`;
  }
  if (table.state === "paused") return `It was paused. PUT /tables/${encodeURIComponent(table.name)}/resume lets it go on.`;
  if (["paused", "stopped"].includes(table.stateText)) {
    return `Its connector is ${table.stateText}. PUT /connectors/${encodeURIComponent(table.connector)}/resume lets it go on.`;
  }
  if (table.condition === "behind") return "Records have waited for several commit intervals. The partitions show where.";
  if (table.condition === "stale") return "Check that the Debezium connector runs, and that it sends heartbeats.";
  return null;
}
