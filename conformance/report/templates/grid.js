// The grid shows the rows and columns that have a cell left.
const columnStyle = document.head.appendChild(document.createElement("style"));
let shownColumns = [];

function showColumns(gridView, { inSetting }) {
  const used = new Set(cells.filter(inSetting).map(({ dtype, autocast }) => `${dtype} ${autocast}`));
  shownColumns = facts.columns.map((column) => used.has(column.join(" ")));
  const spans = new Map();
  const rules = facts.columns.map(([dtype], index) => {
    const selector = `.grid .columns > :nth-child(${index + 2})`;
    if (!shownColumns[index]) return `${selector} { display: none; }`;
    spans.set(dtype, (spans.get(dtype) ?? 0) + 1);
    return spans.get(dtype) === 1 ? `${selector} { border-left: 1px solid var(--rule); }` : "";
  });
  if (columnStyle.textContent !== rules.join("")) columnStyle.textContent = rules.join("");
  for (const heading of gridView.querySelectorAll("[data-dtype]")) {
    show(heading, spans.has(heading.dataset.dtype));
    heading.colSpan = spans.get(heading.dataset.dtype) ?? 1;
  }
}

function showGrid(gridView, chosen) {
  showColumns(gridView, chosen);
  showParts(gridView.querySelectorAll("[data-of]"), chosen.isKept);
  showMarks(gridView, chosen);
  hideEmpty([...gridView.querySelectorAll("tbody, .block, .section"), gridView], "tr[data-of]");
  placeTabStops();
}
