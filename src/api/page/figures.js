// Numbers and times as text, and small plots.
"use strict";

const UNKNOWN = "–";
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const TENTHS = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

const count = (number) => (number == null ? UNKNOWN : (number < 10 ? TENTHS : WHOLE).format(number));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function size(bytes) {
  if (bytes == null) return UNKNOWN;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${count(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds == null) return UNKNOWN;
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

// The server's times are in UTC.
const moment = (text) => (text ? html("time", { datetime: text }, `${text.slice(0, 19).replace("T", " ")} UTC`) : UNKNOWN);

// For each kind of plot: its place in a point of a table's history, and how to write a value.
const SERIES = {
  lag: [1, (value) => plural(value, "record")],
  rate: [2, (value) => `${count(value)} a second`],
  staleness: [3, duration],
};

function series(kind, history = []) {
  const [place, write] = SERIES[kind];
  const points = history.map((point) => [point[0], point[place]]);
  const [start, end] = [points[0]?.[0] ?? 0, points.at(-1)?.[0] ?? 0];
  const values = points.map(([, value]) => value).filter((value) => value != null);
  const peak = Math.max(0, ...values);
  const caption = values.length ? `At most ${write(peak)} in the last ${duration((end - start) / 1000)}` : "Not known";
  return { points, start, end, peak, caption };
}

// An unknown value leaves a gap.
function chart(kind, history) {
  const { points, start, end, peak, caption } = series(kind, history);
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
  const attributes = { class: kind, role: "img", viewBox: "0 0 100 30", preserveAspectRatio: "none" };
  return svg("svg", attributes, svg("title", {}, caption), ...shapes);
}

function lagNote(table) {
  if (table.lag == null) return "unknown";
  if (table.lag === 0) return ["stuck", "stopped"].includes(table.state) ? "none seen" : "caught up";
  return table.lag_seconds == null ? "waiting" : `for ${duration(table.lag_seconds)}`;
}

const tile = (label, value, ...notes) => html("div", { class: "tile" }, quiet(label), html("strong", {}, value), ...notes);
