// The findings come first. The rest is unpacked after they have been drawn, a section at a time.
function route() {
  applyFilters();
  return openCell();
}

// A tab in the background draws no frames.
function painted() {
  return new Promise((done) => (document.hidden ? done() : requestAnimationFrame(() => setTimeout(done))));
}

async function unfoldSections() {
  for (const script of document.querySelectorAll("main > .later")) {
    await painted();
    const before = script.previousElementSibling;
    await unfold(script);
    showView(before.nextElementSibling.id);
  }
}

async function unfoldBoard({ target }) {
  const script = target.open && target.querySelector(":scope > .later");
  if (!script) return;
  await unfold(script);
  showView("speed");
}

const parsed = new Promise((done) => addEventListener("DOMContentLoaded", done));
const started = (async () => {
  applyFilters();
  listenToFilters();
  addEventListener("popstate", route);
  addEventListener("toggle", unfoldBoard, true);
  document.documentElement.classList.remove("unfiltered");
  await painted();
  performance.mark("findings");
  await parsed;
  Object.keys(VIEWS).forEach(showView);
  await openCell();
  await unfoldSections();
  if (decoded(location.hash) in VIEWS) document.getElementById(decoded(location.hash))?.scrollIntoView();
  performance.mark("everything");
})();
