// The filters, which live in the address so that a view can be shared.
const form = document.getElementById("filters");
const columnStyle = document.head.appendChild(document.createElement("style"));
const rows = [...document.querySelectorAll(".grid tbody tr")].map((element) => {
  const axes = { ...element.closest(".section").dataset, ...element.parentNode.dataset, ...element.dataset };
  return { element, axes, text: searchable(`${Object.values(axes).join(" ")} ${facts.ops[axes.op]?.about ?? ""}`) };
});
let shownColumns = [];

function statesFor(status) {
  return status === "fail" ? ["fail", "workaround", "crash", "timeout"] : [status];
}

function showOnlyFirst(elements) {
  for (const element of [...elements].filter((each) => !each.hidden).slice(1)) element.hidden = true;
}

function showColumns(wanted) {
  const fits = (name, value) => !wanted[name] || wanted[name] === value;
  const inRecipe = (index) => !wanted.recipe || facts.recipes[wanted.recipe]?.[index];
  const shown = facts.columns.map(([dtype, mode], index) => fits("dtype", dtype) && fits("autocast", mode) && inRecipe(index));
  const spans = new Map();
  const rules = facts.columns.map(([dtype], index) => {
    const selector = `.grid .columns > :nth-child(${index + 2})`;
    if (!shown[index]) return `${selector} { display: none; }`;
    spans.set(dtype, (spans.get(dtype) ?? 0) + 1);
    return spans.get(dtype) === 1 ? `${selector} { border-left: 1px solid var(--rule); }` : "";
  });
  columnStyle.textContent = rules.join("");
  for (const heading of document.querySelectorAll(".grid [data-dtype]")) {
    heading.hidden = !spans.has(heading.dataset.dtype);
    heading.colSpan = spans.get(heading.dataset.dtype) ?? 1;
  }
  return shown;
}

// `own` has the topics of the cells that match, and `inAnyVersion` a cell for each topic that matches but for its version.
function matchCells(wanted) {
  const matches = searchFor(wanted.q ?? "");
  const states = statesFor(wanted.status);
  const columnTexts = facts.columns.map(([dtype, mode]) => searchable(` ${dtype} ${mode === "off" ? mode : `autocast ${mode}`}`));
  const found = { tally: new Map(), own: new Set(), inAnyVersion: new Map(), cells: new Set(), versions: new Set() };
  for (const { element, axes, text } of rows) {
    const inVersion = !wanted.torch || wanted.torch === axes.torch;
    element.hidden = true;
    if (Object.entries(axes).some(([axis, value]) => axis !== "torch" && wanted[axis] && wanted[axis] !== value)) continue;
    shownColumns.forEach((isShown, column) => {
      const link = isShown && element.cells[column + 1].firstElementChild;
      if (!link) return;
      const topics = link.dataset.topics.split(" ");
      const ownText = text + columnTexts[column];
      const inRecipe = !wanted.recipe || topics.includes(wanted.recipe);
      if (inRecipe) for (const topic of topics) found.inAnyVersion.has(topic) || found.inAnyVersion.set(topic, link);
      const fits = inRecipe && (!wanted.status || states.some((state) => link.classList.contains(state))) && matches(ownText, topics);
      if (fits && !link.classList.contains("not_run")) found.versions.add(axes.torch);
      link.classList.toggle("faded", !fits);
      if (!fits || !inVersion) return;
      element.hidden = false;
      found.cells.add(link.getAttribute("href"));
      const state = ["everyday", "at_scale", "extreme"].find((each) => link.classList.contains(each)) ?? link.classList[1];
      found.tally.set(state, (found.tally.get(state) ?? 0) + 1);
      const messages = topics.filter(isMessage);
      for (const topic of topics) if (!(topic in facts.texts) || matches(ownText, [topic, ...messages])) found.own.add(topic);
    });
  }
  return found;
}

function showFindings(wanted, { own, inAnyVersion }) {
  const section = document.getElementById("findings");
  for (const part of section.querySelectorAll("[data-topic]")) {
    const isChip = part.matches(".history a");
    part.hidden = !(isChip ? inAnyVersion : own).has(part.dataset.topic) || (part.matches(".refusal") && !wanted.q);
    if (!isChip || part.hidden) continue;
    part.dataset.usual ??= part.getAttribute("href");
    const isNarrowed = wanted.dtype || wanted.autocast || wanted.recipe || wanted.kernel || wanted.world_size;
    part.setAttribute("href", isNarrowed ? inAnyVersion.get(part.dataset.topic).getAttribute("href") : part.dataset.usual);
  }
  for (const group of section.querySelectorAll(".first")) showOnlyFirst(group.children);
  for (const { children: [all, ...single] } of section.querySelectorAll(".modes")) {
    all.hidden = single.filter((mode) => !mode.hidden).length === 1;
    for (const mode of single) mode.hidden ||= !all.hidden;
  }
  const shown = [...section.querySelectorAll(".finding:not([hidden])")];
  const rank = (finding) => finding.querySelector(".gravity > :not([hidden])").dataset.rank;
  document.getElementById("faults").append(...shown.sort((one, other) => rank(one) - rank(other)));
  return shown.length + section.querySelectorAll(".refusal:not([hidden])").length;
}

function applyFilters() {
  const wanted = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  shownColumns = showColumns(wanted);
  const found = matchCells(wanted);
  for (const group of document.querySelectorAll(".grid tbody, .block, .section")) {
    group.hidden = !group.querySelector("tr[data-torch]:not([hidden])");
  }
  const anyRan = [...found.tally.keys()].some((state) => state !== "not_run");
  document.getElementById("no-findings").hidden = showFindings(wanted, found) > 0 || !anyRan;
  document.getElementById("findings").hidden = !anyRan;
  document.getElementById("grid").hidden = !found.tally.size;
  document.getElementById("faultless")?.toggleAttribute("hidden", Object.keys(wanted).length > 0);
  document.getElementById("training")?.toggleAttribute("hidden", Boolean(wanted.q || wanted.op || wanted.kernel));
  if (speedView) showTimings(found.cells);
  showAnswer(wanted, found);
  const swept = sweepView ? showOperators(wanted) : 0;
  if (swept && wanted.q) {
    const textContent = `Among all of PyTorch's operators: ${swept}`;
    document.getElementById("answer").append(" ", Object.assign(document.createElement("a"), { href: "#operators", textContent }));
  }
  return wanted;
}

function showAnswer(wanted, { tally, versions }) {
  const states = [...form.elements.status.options].filter((option) => tally.has(option.value));
  const parts = states.map((option) => {
    const text = `${option.text}: ${tally.get(option.value).toLocaleString("en")}`;
    return Object.assign(document.createElement("span"), { className: `mark ${option.value}`, textContent: text });
  });
  let lead = !parts.length ? (rows.length ? "No cell matches." : "") : Object.keys(wanted).length ? "The cells that match" : "All cells";
  if (wanted.torch && versions.size && !versions.has(wanted.torch)) {
    lead = `torch ${wanted.torch} was not run${wanted.device ? ` on ${wanted.device}` : " on these cells"}. These were:`;
    parts.splice(0, Infinity, ...[...versions].map((torch) => {
      const href = `?${new URLSearchParams({ ...wanted, torch })}`;
      return Object.assign(document.createElement("a"), { href, textContent: torch });
    }));
  }
  document.getElementById("answer").replaceChildren(lead, ...parts.flatMap((part) => [" ", part]));
}

// A search is one step back, however many keys it took.
function filtersChanged(event) {
  const query = new URLSearchParams(applyFilters()).toString();
  const isTyping = event?.target.name === "q";
  const step = isTyping && history.state?.isTyping ? "replaceState" : "pushState";
  history[step]({ isTyping }, "", location.pathname + (query && `?${query}`) + location.hash);
  placeTabStops();
}

function readAddress() {
  const query = new URLSearchParams(location.search);
  for (const field of [...form.elements].filter((each) => each.name)) {
    const value = query.get(field.name) ?? "";
    // A link to a value that this table lacks must show nothing, rather than everything.
    if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
    field.value = value;
    if (value) field.parentNode.hidden = false;
  }
  applyFilters();
}

readAddress();
addEventListener("popstate", () => {
  const shown = new URLSearchParams([...new FormData(form)].filter(([, value]) => value.trim()));
  if (`${shown}` === location.search.slice(1)) return;
  readAddress();
  placeTabStops();
});
form.addEventListener("input", filtersChanged);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(filtersChanged));
