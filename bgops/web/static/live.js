// Keeps the page up to date. It changes only what differs, so that selected text and focus survive.
"use strict";

const EVERY = 2000;
const TIMEOUT = 15000;
// A person needs about this long to notice that another button has come under the pointer.
const REACTION = 800;
const pulse = document.getElementById("pulse");
let updatedAt = new Date();
let pointer = null;
let arrival = { form: null, at: 0 };

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old.matches(".operations tbody") && under(".operations")) patchRowsInPlace(old, fresh);
  else patchChildren(old, fresh);
}

// An element with an id is only ever patched from its own newer self, so no button turns into another operation's.
function patchChildren(old, fresh) {
  const unused = new Set(old.childNodes);
  const wanted = [...fresh.childNodes].map((child) => {
    const same = [...unused].find((had) => had.nodeName === child.nodeName && had.id === child.id);
    if (!same) return child;
    unused.delete(same);
    patch(same, child);
    return same;
  });
  unused.forEach((child) => child.remove());
  wanted.forEach((child, n) => old.childNodes[n] === child || old.insertBefore(child, old.childNodes[n] ?? null));
}

// While the pointer is on a list, no row moves. One that has left the list is dimmed, and new ones go last.
function patchRowsInPlace(old, fresh) {
  const rows = new Map([...fresh.children].map((row) => [row.id, row]));
  for (const row of old.children) {
    if (rows.has(row.id)) patch(row, rows.get(row.id));
    else row.classList.add("outdated");
    rows.delete(row.id);
  }
  old.append(...rows.values());
}

function under(selector) {
  return pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(selector);
}

function update(fresh) {
  const [focused, pointedAt] = [document.activeElement, under("form[method=post]")];
  const row = focused.closest("tr");
  patch(document.querySelector("main"), fresh);
  // Moving an element takes the focus from it. If a button has gone, its row's link gets the focus.
  if (focused !== document.activeElement) (focused.isConnected ? focused : row?.querySelector("a"))?.focus({ preventScroll: true });
  const form = under("form[method=post]");
  if (pointedAt && form !== pointedAt) arrival = { form, at: performance.now() };
}

function report(isLive) {
  document.body.classList.toggle("stale", !isLive);
  const text = isLive ? "live" : `no answer since ${updatedAt.toLocaleTimeString()}`;
  if (pulse.textContent !== text) pulse.textContent = text;
}

async function refresh() {
  if (!document.hidden) {
    try {
      // fetch refuses an address that has a password in it.
      const address = location.origin + location.pathname + location.search;
      const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.querySelector("main[data-live]");
      if (fresh) {
        update(fresh);
        document.title = page.title;
        updatedAt = new Date();
      }
      report(Boolean(fresh));
    } catch {
      report(false);
    }
  }
  setTimeout(refresh, EVERY);
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  const isSurprise = event.target === arrival.form && performance.now() - arrival.at < REACTION;
  if (isSurprise || (question && !confirm(question))) event.preventDefault();
});
document.addEventListener("pointermove", (event) => {
  pointer = event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY };
});
document.documentElement.addEventListener("pointerleave", () => (pointer = null));

// The answer to a control that failed names the page to follow in its place.
const { address } = document.querySelector("main").dataset;
if (address) history.replaceState(null, "", new URL(address, document.URL));

if (document.querySelector("main[data-live]")) {
  report(true);
  setTimeout(refresh, EVERY);
}
