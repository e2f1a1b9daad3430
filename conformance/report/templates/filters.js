// The filters live in the address, so that a view can be shared and Back restores it.
const form = document.getElementById("filters");
const fields = [...form.elements].filter((field) => field.name);
const VIEWS = { grid: showGrid, operators: showOperators, speed: showTimings, training: showTrainings };
let shownQuery, chosen;

function showTrainings(trainingView, { isKept }) {
  showParts([trainingView, ...trainingView.querySelectorAll("[data-of]")], isKept);
}

function showView(id) {
  const view = document.getElementById(id);
  if (!view || document.readyState === "loading") return;
  VIEWS[id](view, chosen);
  show(document.querySelector(`nav [href="#${id}"]`), !view.hidden);
}

function showFields(wanted) {
  for (const field of fields) {
    const value = wanted[field.name] ?? "";
    // A link to a value that this table lacks must show nothing, rather than everything.
    if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
    if (field.value.trim() !== value.trim()) field.value = value;
    if (!value) continue;
    field.parentNode.hidden = false;
    field.closest("details")?.setAttribute("open", "");
  }
}

function wantedNow() {
  return Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value.trim()));
}

function applyFilters() {
  if (shownQuery === location.search) return;
  const isAsWritten = shownQuery === undefined && !location.search;
  shownQuery = location.search;
  chosen = selection(wantedNow());
  showFields(chosen.wanted);
  showAnswer(chosen, isAsWritten ? findings.length : showFindings(chosen));
  showGaps(chosen);
  Object.keys(VIEWS).forEach(showView);
}

// No step leaves the address as it was, or Back would seem dead. A search is one step, however many keys it took.
function goTo(wanted, isTyping = false) {
  const query = new URLSearchParams(Object.entries(wanted).filter(([, value]) => value)).toString();
  if (query === new URLSearchParams(wantedNow()).toString()) return;
  const isStillTyping = isTyping && history.state?.before !== undefined;
  if (isStillTyping && history.state.before === query) return history.back();
  const before = isStillTyping ? history.state.before : new URLSearchParams(wantedNow()).toString();
  history[isStillTyping ? "replaceState" : "pushState"](isTyping ? { before } : null, "", location.pathname + (query && `?${query}`));
  route();
}

function listenToFilters() {
  addEventListener("input", ({ target }) => {
    const value = target.type === "checkbox" && !target.checked ? "" : target.value.trim();
    if (target.name) goTo({ ...wantedNow(), [target.name]: value }, target.name === "q");
  });
  form.addEventListener("reset", () => goTo({}));
}

form.addEventListener("submit", (event) => event.preventDefault());
if (matchMedia("(max-width: 50rem)").matches) form.querySelector("details").open = false;
