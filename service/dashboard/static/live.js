// Keeps a page current. The server renders it again, and each [data-live] region is patched in place, so focus,
// selection and scroll stay where they are. [data-keep] marks what the browser owns: plots, and forms being filled.
// [data-keeps] names one attribute that it owns.
// A page is refreshed on the events of [data-events], or on a timer if it has [data-poll].

const LEAST_GAP_MS = 1000;
const POLL_MS = 2000;
const listeners = [];
let source = null;
let timer = null;
let latest = 0;
let loading = null;
let missedEvent = false;
let gap = LEAST_GAP_MS;

export function keepLive(onUpdate = () => {}) {
  listeners.push(onUpdate);
  // A hidden tab lets go of its stream: browsers allow only six connections to one server.
  document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : refresh()));
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-in-place]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    showAddress(link.href);
  });
  onUpdate();
  connect();
}

// Until the next refresh. Resolves once no request for the page is under way.
export async function pause() {
  latest++;
  clearTimeout(timer);
  disconnect();
  await loading;
}

export function showAddress(url) {
  history.replaceState(null, "", url);
  return refresh();
}

export async function refresh() {
  const mine = ++latest;
  const started = performance.now();
  clearTimeout(timer);
  [timer, loading, missedEvent] = [null, load(), false];
  const page = await loading;
  if (mine !== latest) return;
  loading = null;
  document.getElementById("offline").hidden = page !== null;
  if (page === null) return refreshAfter(LEAST_GAP_MS);
  document.title = page.title;
  for (const region of document.querySelectorAll("[data-live]")) patch(region, page.getElementById(region.id));
  for (const listener of listeners) listener();
  // The dashboard shares its machine with latency measurements, so a page that is costly to render asks less often.
  gap = Math.min(10_000, Math.max(LEAST_GAP_MS, 5 * (performance.now() - started)));
  if (missedEvent) refreshAfter(gap);
  connect();
}

async function load() {
  try {
    const response = await fetch(location.href, { cache: "no-store", signal: AbortSignal.timeout(30_000) });
    if (response.status >= 500) return null;
    // Logged out, or the job was deleted: let the server show it.
    if (response.redirected || !response.ok) return location.reload(), null;
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return null;
  }
}

function refreshAfter(delay) {
  if (loading) missedEvent = true;
  else if (!document.hidden) timer ??= setTimeout(refresh, delay);
}

function connect() {
  if (document.querySelector("[data-poll]")) return refreshAfter(Math.max(POLL_MS, gap));
  const url = document.querySelector("[data-events]")?.dataset.events;
  if (!url || document.hidden) return disconnect();
  if (source) return;
  source = new EventSource(url);
  for (const name of ["job", "trial", "log"]) source.addEventListener(name, () => refreshAfter(gap));
  // EventSource gives up for good on a proxy's 502, so reconnecting is left to the next refresh.
  for (const name of ["end", "error"]) {
    source.addEventListener(name, () => {
      disconnect();
      refreshAfter(LEAST_GAP_MS / 2);
    });
  }
}

function disconnect() {
  source?.close();
  source = null;
}

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== old.dataset.keeps) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((node, index) => (index < before.length ? patch(before[index], node) : old.append(node)));
  for (const node of before.slice(after.length)) node.remove();
}
