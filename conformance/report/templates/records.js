// The records that index.py describes, and the parts of the page that stand for them.
const AXES = ["op", "kernel", "dtype", "autocast", "device", "world_size", "hardware"];
const facts = JSON.parse(document.getElementById("facts").textContent);
const records = readRecords();
const cells = records.filter((record) => record.kind === "cell");

function readRecords() {
  const fields = Object.entries(facts.records);
  return facts.records.kind.chosen.map((_, number) => {
    const record = {};
    for (const [name, { values, chosen }] of fields) record[name] = values[chosen[number]];
    record.torch = facts.editions[record.edition].torch;
    record.hardware = facts.editions[record.edition].hardware;
    return record;
  });
}

function idOf({ op, kernel, dtype, autocast, device, world_size }) {
  return `${op}-${kernel}-${dtype}-${autocast}-${device}-${world_size}`;
}

function anchorOf(record) {
  return idOf(record) + facts.editions[record.edition].anchor;
}

function hrefOf(record) {
  return `#${encodeURIComponent(anchorOf(record).toWellFormed()).replaceAll("%2B", "+").replaceAll("%40", "@")}`;
}

function is(record, state) {
  return record.states.includes(state);
}

// The tests that the filters make of a record, from the widest to the narrowest.
function selection(wanted) {
  const axes = AXES.filter((axis) => wanted[axis]);
  const isFound = searchFor(wanted.q ?? "");
  const inRecipe = (record) => !wanted.recipe || record.recipes.includes(wanted.recipe) || record.borrowed.includes(wanted.recipe);
  const inSetting = (record) => axes.every((axis) => record[axis] === wanted[axis]) && inRecipe(record);
  const inVersion = (record) => !wanted.torch || record.torch === wanted.torch;
  const inAnyVersion = (record) => inSetting(record) && (!wanted.status || is(record, wanted.status)) && isFound(record);
  const kept = new Set(records.filter((record) => inVersion(record) && inAnyVersion(record)));
  return { wanted, isFound, inSetting, inVersion, inAnyVersion, isKept: (record) => kept.has(record) };
}

function recordsOf(part, attribute = "data-of") {
  return (part.records ??= part.getAttribute(attribute).split(" ").filter(Boolean).map((number) => records[number]));
}

function show(element, isShown) {
  element?.toggleAttribute("hidden", !isShown);
}

function pointAt(part, record) {
  if (part.target !== undefined && part.record !== record) part.setAttribute("href", hrefOf((part.record = record)));
}

function showParts(parts, isKept) {
  for (const part of parts) {
    const record = recordsOf(part).find(isKept);
    show(part, record);
    if (record) pointAt(part, record);
  }
}

function showOnlyFirsts(root) {
  for (const group of root.querySelectorAll(".first")) {
    for (const part of [...group.children].filter((each) => !each.hidden).slice(1)) part.hidden = true;
  }
}

// A mark that does not match keeps its place in its row, faded.
function showMarks(root, { isKept, inVersion }) {
  for (const mark of root.querySelectorAll("[data-mark]")) {
    const own = recordsOf(mark, "data-mark");
    mark.classList.toggle("faded", !own.some(isKept));
    if (own.length < 2) continue;
    pointAt(mark, own.find(isKept) ?? own.find(inVersion) ?? own[0]);
    if (mark.lastElementChild.textContent !== mark.record.figure) mark.lastElementChild.textContent = mark.record.figure;
  }
}

function hideEmpty(groups, content) {
  for (const group of groups) show(group, group.querySelector(`${content}:not([hidden])`));
}
