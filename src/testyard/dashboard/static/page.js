// Keeps a page up to date, and copies commands. Every page works without it.

const main = document.querySelector("main");
const served = new Map(); // each live part as the server last gave it, before the reader touched it

function adopt(part) {
  served.set(part.id, part.innerHTML);
}

function offerCopying() {
  for (const button of document.querySelectorAll("[data-copy]")) button.hidden = !navigator.clipboard;
}

function replace(part, fresh) {
  const opened = new Map([...part.querySelectorAll("details[id]")].map((one) => [one.id, one.open]));
  const focused = [...part.querySelectorAll("*")].indexOf(document.activeElement);
  const scrolled = [...part.querySelectorAll("pre, .card")].map((one) => [one.scrollLeft, one.scrollTop]);
  adopt(fresh);
  part.replaceWith(fresh);
  for (const one of fresh.querySelectorAll("details[id]")) one.open = opened.get(one.id) ?? one.open;
  fresh.querySelectorAll("pre, .card").forEach((one, at) => one.scrollTo(...(scrolled[at] ?? [0, 0])));
  fresh.querySelectorAll("*")[focused]?.focus({ preventScroll: true });
}

function follow() {
  scrollTo(0, document.documentElement.scrollHeight);
}

// Returns whether a part is out of date, since the reader has selected text in it.
async function refresh() {
  const here = location.origin + location.pathname + location.search;
  const answer = await fetch(here, { signal: AbortSignal.timeout(15000) });
  if (!answer.ok) throw new Error(answer.statusText);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const isAtEnd = innerHeight + scrollY > document.documentElement.scrollHeight - 60;
  const isFollowing = isAtEnd && document.querySelector("[data-follow]");
  const selection = getSelection();
  let isHeld = false;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (!fresh || fresh.innerHTML === served.get(part.id)) continue;
    if (!selection.isCollapsed && selection.containsNode(part, true)) isHeld = true;
    else replace(part, fresh);
  }
  document.title = page.title;
  if (!isHeld) main.dataset.refresh = page.querySelector("main").dataset.refresh;
  offerCopying();
  if (isFollowing && selection.isCollapsed) follow();
  return isHeld;
}

function warn(text) {
  const notice = document.getElementById("stale");
  notice.hidden = !text;
  if (notice.textContent !== text) notice.textContent = text;
}

async function keepFresh() {
  let answered = new Date();
  while (main.dataset.refresh) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * main.dataset.refresh));
    if (document.hidden) continue;
    try {
      warn((await refresh()) ? "The part with your selection is not updated until you clear it." : "");
      answered = new Date();
    } catch {
      warn(`The server does not answer. This page is as it was at ${answered.toLocaleTimeString()}.`);
    }
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

document.querySelectorAll("[data-live]").forEach(adopt);
offerCopying();
if (document.querySelector("[data-follow]")) follow();
keepFresh();
