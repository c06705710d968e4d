// Keeps the page up to date. It changes only what differs, so that selected text and focus survive.
"use strict";

const EVERY = 2000;
const PATIENCE = 15000;
const pulse = document.getElementById("pulse");
let updatedAt = new Date();

function patch(old, fresh) {
  // A button is never turned into another operation's while it is being pressed.
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
    old.replaceWith(fresh);
  } else if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
    has.forEach((child, n) => (had[n] ? patch(had[n], child) : old.append(child)));
    had.slice(has.length).forEach((child) => child.remove());
  }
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
      const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.querySelector("main[data-live]");
      if (fresh) {
        patch(document.querySelector("main"), fresh);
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
  if (question && !confirm(question)) event.preventDefault();
});

if (document.querySelector("main[data-live]")) {
  report(true);
  setTimeout(refresh, EVERY);
}
