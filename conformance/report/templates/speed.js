// The benchmark view shows one size at a time, and only the cells that the filters leave.
const speedView = document.getElementById("speed");

function showSize() {
  const size = speedView.querySelector("#sizes :checked").value;
  for (const board of speedView.querySelectorAll(".board")) {
    const parts = [...board.querySelectorAll("[data-size]")];
    const hasIt = parts.some((part) => part.dataset.size === size);
    for (const part of parts) part.hidden = hasIt && part.dataset.size !== size;
  }
}

function showTimings(matched) {
  for (const element of speedView.querySelectorAll("[data-cell]")) {
    element.toggleAttribute("hidden", !matched.has(element.dataset.cell));
  }
  for (const winners of speedView.querySelectorAll(".winners")) {
    winners.lastElementChild.hidden = false;
    showOnlyFirst(winners.children);
  }
  for (const race of speedView.querySelectorAll(".race")) {
    const first = race.querySelector("tr:not([hidden]) .best");
    for (const badge of race.querySelectorAll(".best")) badge.hidden = badge !== first;
  }
  for (const group of [...speedView.querySelectorAll(".board, .boards"), speedView]) {
    group.hidden = !group.querySelector("tr[data-cell]:not([hidden])");
  }
}

if (speedView) {
  showSize();
  speedView.addEventListener("change", showSize);
}
