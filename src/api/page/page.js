// Asks the worker, and shows the view that the address names after its "#".
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const LIST_POINTS = 30;

let latest = null;
let tableAnswer = null;
// Why the last refresh failed, if it did.
let failure = null;
// Only the newest refresh may draw, and ask for the next.
let refreshes = 0;

const placeOf = (url) => Object.fromEntries(new URLSearchParams(new URL(url).hash.slice(1)));
const currentPlace = () => placeOf(location.href);

function draw() {
  const place = currentPlace();
  const since = latest ? ` This is how things stood at ${new Date(latest.now_ms).toLocaleTimeString()}.` : "";
  const notice = failure ? `The worker does not answer (${failure}).${since}` : latest?.error;
  byId("notice").hidden = !notice;
  patch(byId("notice"), notice && document.createTextNode(notice));
  byId("filter").hidden = Boolean(place.table);
  document.body.classList.toggle("unanswered", Boolean(failure));
  if (failure) document.title = "No answer · Frazil";
  if (!latest) return;
  const tables = latest.connectors.flatMap(tablesOf);
  const verdict = verdictOf(latest, tables);
  if (!failure) document.title = [place.table, verdict[1], "Frazil"].filter(Boolean).join(" · ");
  patch(byId("worker"), document.createTextNode(`${latest.version} on ${latest.worker}`));
  patch(byId("view"), ...(place.table ? tableView(latest, tableAnswer, place) : listView(latest, tables, verdict, place)));
}

// The statuses in `answers` come with a message that the view shows.
async function ask(path, answers = []) {
  // The page's own address may hold a user and a password, which fetch refuses.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok && !answers.includes(response.status)) throw new Error(`status ${response.status}`);
  return response.json();
}

function askForTable({ table, connector }) {
  const query = connector ? `?${new URLSearchParams({ connector })}` : "";
  return table ? ask(`tables/${encodeURIComponent(table)}${query}`, [404, 409, 503]) : null;
}

async function refresh() {
  const own = ++refreshes;
  const place = currentPlace();
  const asked = [ask(`status?points=${place.table ? 0 : LIST_POINTS}`), askForTable(place)];
  const outcome = await Promise.all(asked).catch((error) => error);
  if (own !== refreshes) return;
  failure = Array.isArray(outcome) ? null : outcome.message;
  if (!failure) [latest, tableAnswer] = outcome;
  setTimeout(() => own === refreshes && refresh(), REFRESH_MS);
  draw();
}

function showFilter() {
  const filter = currentPlace().filter ?? "";
  if (byId("filter").value !== filter) byId("filter").value = filter;
}

// A new view gets the focus: a table's at its title, and the list at the table that was open.
function navigate({ oldURL }) {
  const [before, now] = [placeOf(oldURL), currentPlace()];
  const isNewView = before.table !== now.table || before.connector !== now.connector;
  if (isNewView) tableAnswer = null;
  showFilter();
  draw();
  const links = [...document.querySelectorAll("[data-table] a")];
  if (!isNewView) {
    if (now.all && !before.all) links[FIRST_ROWS]?.focus();
    return;
  }
  scrollTo(0, 0);
  const wasOpen = (link) => placeOf(link.href).table === before.table && placeOf(link.href).connector === before.connector;
  (now.table ? byId("title") : links.find(wasOpen))?.focus();
  refresh();
}

byId("filter").addEventListener("input", ({ target }) => location.replace(addressOf({ ...currentPlace(), filter: target.value })));
addEventListener("hashchange", navigate);
showFilter();
refresh();
