// The operators of the sweep follow the same filters as the grid, and one of their own.
function showOperators(sweepView, chosen) {
  const rows = sweepView.querySelectorAll(".operator[data-of]");
  showParts(sweepView.querySelectorAll("[data-of]"), chosen.isKept);
  showOnlyFirsts(sweepView);
  showMarks(sweepView, chosen);
  hideEmpty([sweepView], ".operator[data-of]");
  if (chosen.wanted.changed) for (const row of rows) row.hidden ||= !("changed" in row.dataset);
  hideEmpty(sweepView.querySelectorAll(".block"), ".operator");
  document.getElementById("only-changed").checked = Boolean(chosen.wanted.changed);
}
