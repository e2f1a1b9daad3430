// The findings that the filters leave, and below them those that only other versions of torch have.
const findingsView = document.getElementById("findings");
const findings = [...findingsView.querySelectorAll(".finding")];
const ANSWERS = {
  fixed: "fixed in",
  not_yet: "not yet there in",
  absent: "not seen, with another processor, seed or suite, in",
  untold: "hidden by another failure or a skip in",
  not_run: "not run in",
};

function showHistory(finding, isKept, { inSetting }) {
  const shown = recordsOf(finding).filter(isKept);
  // The cells that stand for a recipe which did not run are those that the fault was borrowed from.
  const ids = new Set(shown.map(idOf));
  const isBeside = (record) => inSetting(record) || ids.has(idOf(record));
  const places = new Set(shown.map(({ kernel, device }) => `${kernel} ${device}`));
  const counts = (record) => isBeside(record) && places.has(`${record.kernel} ${record.device}`);
  showParts(finding.querySelectorAll(".history a"), counts);
  for (const version of finding.querySelectorAll("[data-unless]")) show(version, !recordsOf(version, "data-unless").some(counts));
  for (const chip of finding.querySelectorAll(".untested")) chip.hidden ||= !chip.querySelector("[data-unless]:not([hidden])");
}

function showFinding(finding, isKept, chosen) {
  showParts(finding.querySelectorAll("[data-of]"), isKept);
  showHistory(finding, isKept, chosen);
  showOnlyFirsts(finding);
  for (const { children: [all, ...single] } of finding.querySelectorAll(".modes")) {
    all.hidden = single.filter((mode) => !mode.hidden).length === 1;
    for (const mode of single) mode.hidden ||= !all.hidden;
  }
  finding.querySelector(".aside")?.remove();
  const borrowed = recordsOf(finding).filter((record) => isKept(record) && record.borrowed.includes(chosen.wanted.recipe));
  const where = [...new Set(borrowed.map(({ kernel, device }) => `${kernel} on ${device}`))].join(", ");
  if (where) addAside(finding, `Your dtypes were not checked for ${where}. The fault shows there in plain fp32, so expect it in yours too.`);
}

function addAside(finding, text) {
  const aside = finding.querySelector(".aside") ?? Object.assign(html("p"), { className: "aside" });
  aside.prepend(`${text} `);
  (finding.querySelector(".when") ?? finding.querySelector("div > p")).after(aside);
}

// What became of it in one version.
function outcomeIn(finding, torch) {
  const chips = [...finding.querySelectorAll(".history a:not([hidden])")].filter((chip) => chip.record.torch === torch);
  return ["fails", ...Object.keys(ANSWERS)].find((each) => chips.some((chip) => chip.dataset.outcome === each)) ?? "not_run";
}

function placeWorstFirst(parent, shown) {
  const rank = (finding) => finding.querySelector(".gravity > :not([hidden])").dataset.rank;
  shown.sort((one, other) => rank(one) - rank(other));
  const before = [...parent.children].filter((finding) => !finding.hidden);
  if (shown.some((finding, at) => finding !== before[at])) parent.append(...shown);
}

function showElsewhere(others, torch, isAll) {
  const elsewhere = document.getElementById("elsewhere");
  const tally = Object.keys(ANSWERS).map((outcome) => [outcome, others.filter((each) => each.dataset.outcome === outcome).length]);
  const told = tally.filter(([, number]) => number).map(([outcome, number]) => `${number} ${ANSWERS[outcome]} ${torch}`);
  elsewhere.firstElementChild.textContent = `Seen only in other versions: ${told.join("; ")}`;
  placeWorstFirst(elsewhere.lastElementChild, others);
  show(elsewhere, others.length);
  elsewhere.open = isAll;
}

function showFindings(chosen) {
  const { wanted, isKept, inAnyVersion } = chosen;
  const [own, others] = [[], []];
  for (const finding of findings) {
    const test = [isKept, inAnyVersion].find((each) => recordsOf(finding).some(each));
    if (test) showFinding(finding, test, chosen);
    const outcome = test === inAnyVersion ? outcomeIn(finding, wanted.torch) : "fails";
    if (test === isKept) own.push(finding);
    if (outcome !== "fails") {
      others.push(finding);
      addAside(finding, `${ANSWERS[outcome].replace(/^./, (first) => first.toUpperCase())} ${wanted.torch}.`);
    }
    finding.dataset.outcome = outcome;
    show(finding, test === isKept || outcome !== "fails");
  }
  placeWorstFirst(document.getElementById("faults"), own);
  showElsewhere(others, wanted.torch, !own.length);
  const asksForRefusals = wanted.q || wanted.status === "unsupported";
  for (const refusal of findingsView.querySelectorAll(".refusal")) {
    showParts([refusal, ...refusal.querySelectorAll("[data-of]")], (record) => asksForRefusals && isKept(record));
    showOnlyFirsts(refusal);
  }
  const ran = cells.filter((cell) => isKept(cell) && is(cell, "ran"));
  const isClean = !wanted.status && !own.length && ran.length > 0 && !ran.some((cell) => is(cell, "fail"));
  show(document.getElementById("no-findings"), isClean);
  show(document.getElementById("faultless"), ![...AXES, "torch", "recipe", "status", "q"].some((name) => wanted[name]));
  show(findingsView, isClean || findingsView.querySelector("article:not([hidden])"));
  return own.length;
}
