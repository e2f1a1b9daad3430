// The lines under the filters: how many cells match, and what was not run.
const SEVERITIES = ["everyday", "at_scale", "extreme"];

function distinct(some, name) {
  return [...new Set(some.map((record) => record[name]))];
}

function tallyOf(kept) {
  const states = kept.map((cell) => SEVERITIES.find((each) => is(cell, each)) ?? cell.states[0]);
  return [...form.elements.status.options].filter((option) => states.includes(option.value)).map(({ value, text }) => {
    const number = states.filter((state) => state === value).length.toLocaleString("en");
    return Object.assign(html("span", `${text}: ${number}`), { className: `mark ${value}` });
  });
}

// Says that a version was not run only if it was not: it may well have run, and have no cell that matches.
function versionsInstead({ wanted, inSetting, inVersion, inAnyVersion }) {
  const others = cells.filter((cell) => !inVersion(cell) && is(cell, "called") && inAnyVersion(cell));
  const ids = new Set(others.map(idOf));
  const own = cells.filter((cell) => inVersion(cell) && is(cell, "called") && inSetting(cell));
  if (!others.length || own.some(inAnyVersion)) return [];
  const where = wanted.device && !cells.some((cell) => inVersion(cell) && is(cell, "called") && cell.device === wanted.device);
  const lead = own.some((cell) => ids.has(idOf(cell)))
    ? `torch ${wanted.torch} ran, and none of its cells matches. Some do in:`
    : `torch ${wanted.torch} was not run on ${where ? wanted.device : "these cells"}. These were:`;
  return [lead, ...distinct(others, "torch").map((torch) => link(`?${new URLSearchParams({ ...wanted, torch })}`, torch))];
}

function showAnswer(chosen, findingsShown) {
  const kept = cells.filter(chosen.isKept);
  const parts = versionsInstead(chosen);
  if (!parts.length && kept.length) parts.push(kept.length < cells.length ? "The cells that match" : "All cells", ...tallyOf(kept));
  const operators = distinct(records.filter((record) => record.kind === "operator" && chosen.isKept(record)), "op").length;
  if (operators && (chosen.wanted.q || !kept.length)) parts.push(link("#operators", `Among all of PyTorch's operators: ${operators}`));
  if (!parts.length && !findingsShown && !records.some(chosen.isKept)) parts.push("No cell matches.");
  document.getElementById("answer").replaceChildren(...parts.flatMap((part) => [part, " "]));
}

function kernelOf({ op, kernel }) {
  return `${op} · ${kernel}`;
}

// What the reader asked about, and no cell in the reader's setting answers. A kernel for another device is no gap.
function gapsOn(device, asked, answered) {
  const ran = new Set(answered.filter((cell) => cell.device === device).flatMap((cell) => [cell.op, kernelOf(cell)]));
  const foreign = new Set(cells.filter((cell) => cell.device === device && is(cell, "unsupported") && !is(cell, "called")).map(kernelOf));
  const kernels = [...new Set(asked.filter((cell) => ran.has(cell.op)).map(kernelOf))].filter((name) => !ran.has(name) && !foreign.has(name));
  return { device, ops: distinct(asked, "op").filter((op) => !ran.has(op)).sort(), kernels: kernels.sort() };
}

function showGaps({ wanted, isFound, inSetting, inVersion }) {
  const isAsked = (cell) => ["op", "kernel"].every((axis) => !wanted[axis] || wanted[axis] === cell[axis]) && isFound(cell);
  const asked = [...new Map(cells.filter(isAsked).map((cell) => [`${kernelOf(cell)} ${cell.device}`, cell])).values()];
  const ofAnyKernel = (cell) => inSetting(wanted.kernel ? { ...cell, kernel: wanted.kernel } : cell);
  const answered = cells.filter((cell) => is(cell, "called") && inVersion(cell) && ofAnyKernel(cell));
  const devices = wanted.device ? [wanted.device] : distinct(asked, "device").sort();
  const gaps = devices.map((device) => gapsOn(device, asked, answered)).filter(({ ops, kernels }) => ops.length || kernels.length);
  const all = distinct(asked, "op").length;
  const brief = ({ device, ops, kernels }) => {
    const parts = [ops.length > 1 ? `${ops.length} of ${all} ops` : ops[0], kernels.length > 1 ? `${kernels.length} kernels` : kernels[0]];
    return `${parts.filter(Boolean).join(" and ")} on ${device}`;
  };
  const lists = gaps.flatMap(({ device, ops, kernels }) => [[`Ops on ${device}`, ops], [`Kernels on ${device}`, kernels]]);
  const lines = lists.filter(([, list]) => list.length).map(([lead, list]) => html("p", html("b", `${lead}: `), `${list.join(", ")}.`));
  const note = document.getElementById("not-run");
  note.replaceChildren(html("summary", `Not run, and so not known to pass: ${gaps.map(brief).join("; ")}`), ...lines);
  show(note, gaps.length);
  const names = new Set(asked.map(kernelOf));
  showOlderSuites(answered.filter((cell) => names.has(kernelOf(cell))));
}

function showOlderSuites(answered) {
  const suiteOf = (cell) => facts.editions[cell.edition].olderSuite;
  const older = answered.filter(suiteOf);
  const isAll = distinct(older, "device").every((device) => answered.every((cell) => cell.device !== device || suiteOf(cell)));
  const note = document.getElementById("older-suite");
  note.textContent = `${isAll ? "The" : "Some"} results on ${distinct(older, "device").join(" and ")} are from an older suite, ${[...new Set(older.map(suiteOf))].join(" and ")}, with fewer checks. A pass there says less.`;
  show(note, older.length);
}
