// The benchmark view shows one size at a time, and only the cells that the filters leave.
function showTimings(speedView, { wanted, isKept }) {
  const sizes = [...speedView.querySelectorAll("#sizes input")];
  const chosen = sizes.find((each) => each.value === wanted.size) ?? sizes.find((each) => each.defaultChecked);
  chosen.checked = true;
  showParts(speedView.querySelectorAll("[data-of]"), isKept);
  for (const board of speedView.querySelectorAll(".board")) {
    const parts = [...board.querySelectorAll("[data-size]")];
    const hasIt = parts.some((part) => part.dataset.size === chosen.value);
    for (const part of parts) show(part, !hasIt || part.dataset.size === chosen.value);
  }
  for (const none of speedView.querySelectorAll(".winners > :last-child")) none.hidden = false;
  showOnlyFirsts(speedView);
  for (const race of speedView.querySelectorAll(".race")) {
    const first = race.querySelector("tr:not([hidden]) .best");
    for (const badge of race.querySelectorAll(".best")) show(badge, badge === first);
  }
  hideEmpty([...speedView.querySelectorAll(".boards"), speedView], ".board");
}
