// The operators of the sweep follow the search, the version, the device and the result.
const sweepView = document.getElementById("operators");
const operators = [...(sweepView?.querySelectorAll("tbody tr") ?? [])].map((element) => {
  return { element, name: searchable(element.cells[0].textContent), remark: element.lastElementChild.textContent };
});

// Returns how many are left.
function showOperators(wanted) {
  const [words, isQuoted] = [wordTests(wanted.q ?? ""), quotedIn(wanted.q ?? "")];
  const onlyChanged = document.getElementById("only-changed").checked;
  const elsewhere = wanted.op || wanted.kernel || (wanted.device ?? "cpu") !== "cpu";
  const names = new Set();
  for (const { element, name, remark } of operators) {
    const text = `${name} fp16 bf16 autocast cpu`;
    const isFound = words.every((isIn) => isIn(text)) || isQuoted(remark);
    const inVersion = !wanted.torch || element.dataset.versions.split(" ").includes(wanted.torch);
    const hasState = !wanted.status || statesFor(wanted.status).some((state) => element.getElementsByClassName(state).length);
    element.hidden = elsewhere || !isFound || !inVersion || !hasState || (onlyChanged && !("changed" in element.dataset));
    if (!element.hidden) names.add(name);
  }
  sweepView.hidden = !names.size && !onlyChanged;
  return names.size;
}

sweepView?.addEventListener("change", () => applyFilters());
