// The filters, which live in the address so that a view can be shared.
const form = document.getElementById("filters");
const findings = [...document.querySelectorAll(".finding")];
const columnStyle = document.head.appendChild(document.createElement("style"));
const topicTexts = Object.fromEntries([
  ...findings.map((finding, index) => [`f${index}`, finding.querySelector("p").textContent.toLowerCase()]),
  ...facts.messages.map((message, index) => [`m${index}`, message.toLowerCase()]),
]);
const rows = [...document.querySelectorAll(".grid tbody tr")].map((element) => {
  const axes = { ...element.closest(".section").dataset, ...element.parentNode.dataset, ...element.dataset };
  return { element, axes, text: Object.values(axes).join(" ").toLowerCase() };
});

function showColumns(wanted) {
  const fits = (name, value) => !wanted[name] || wanted[name] === value;
  const shown = facts.columns.map(([dtype, autocast]) => fits("dtype", dtype) && fits("autocast", autocast));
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

function applyFilters() {
  const wanted = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  const matches = searchFor(wanted.q ?? "", topicTexts);
  const shown = showColumns(wanted);
  const columnTexts = facts.columns.map(([dtype, mode]) => ` ${dtype} ${mode === "off" ? mode : `autocast ${mode}`}`);
  const tally = new Map();
  const relevant = new Set();
  const matched = new Set();
  for (const { element, axes, text } of rows) {
    let any = false;
    if (Object.entries(axes).every(([axis, value]) => !wanted[axis] || wanted[axis] === value)) {
      shown.forEach((isShown, column) => {
        const link = isShown && element.cells[column + 1].firstElementChild;
        if (!link) return;
        const topics = link.dataset.topics?.split(" ") ?? [];
        const ownText = text + columnTexts[column];
        const match = (!wanted.status || link.classList.contains(wanted.status)) && matches(ownText, topics);
        link.classList.toggle("faded", !match);
        if (!match) return;
        any = true;
        if (speedView) matched.add(link.getAttribute("href"));
        tally.set(link.classList[1], (tally.get(link.classList[1]) ?? 0) + 1);
        const messages = topics.filter((topic) => topic[0] === "m");
        for (const topic of topics) if (matches(ownText, [topic, ...messages])) relevant.add(topic);
      });
    }
    element.hidden = !any;
  }
  for (const group of document.querySelectorAll(".grid tbody, .block, .section")) {
    group.hidden = !group.querySelector("tr[data-torch]:not([hidden])");
  }
  findings.forEach((finding, index) => (finding.hidden = !relevant.has(`f${index}`)));
  const filtered = Object.keys(wanted).length > 0;
  document.getElementById("no-findings").hidden = !tally.size || findings.some((finding) => !finding.hidden);
  document.getElementById("faultless")?.toggleAttribute("hidden", filtered);
  if (speedView) showTimings(matched);
  showAnswer(tally, filtered);
  return wanted;
}

function showAnswer(tally, filtered) {
  const states = [...form.elements.status.options].filter((option) => tally.has(option.value));
  const parts = states.map((option) => {
    const text = `${option.text}: ${tally.get(option.value).toLocaleString("en")}`;
    return Object.assign(document.createElement("span"), { className: `mark ${option.value}`, textContent: text });
  });
  const lead = !parts.length ? "No cell matches." : filtered ? "The cells that match" : "All cells";
  document.getElementById("answer").replaceChildren(lead, ...parts.flatMap((part) => [" ", part]));
}

function filtersChanged() {
  const query = new URLSearchParams(applyFilters()).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`) + location.hash);
  placeTabStops();
}

for (const [name, value] of new URLSearchParams(location.search)) {
  const field = form.elements.namedItem(name);
  if (!field) continue;
  // A link to a value that this table lacks must show nothing, rather than everything.
  if (field.options && ![...field.options].some((option) => option.value === value)) field.add(new Option(value, value));
  field.value = value;
  field.parentNode.hidden = false;
}
applyFilters();
form.addEventListener("input", filtersChanged);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(filtersChanged));
