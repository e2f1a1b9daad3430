// Each block of the grid is one tab stop, and the arrow keys move within it.
const STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

function placeTabStops() {
  for (const link of document.querySelectorAll('.grid a:not([tabindex="-1"])')) link.tabIndex = -1;
  for (const grid of document.querySelectorAll(".grid")) {
    const links = [...grid.querySelectorAll("tbody tr:not([hidden])")].slice(0, 1).flatMap((row) => [...row.querySelectorAll("a")]);
    links.find(inShownColumn)?.setAttribute("tabindex", 0);
  }
}

function inShownColumn(link) {
  return shownColumns[link.parentNode.cellIndex - 1];
}

addEventListener("keydown", (event) => {
  const step = STEPS[event.key];
  if (!step || event.altKey || event.metaKey || !event.target.matches(".grid a")) return;
  event.preventDefault();
  const grid = event.target.closest(".grid");
  let [row, column] = [event.target.closest("tr").rowIndex, event.target.parentNode.cellIndex];
  while (grid.rows[(row += step[0])]?.cells[(column += step[1])]) {
    const link = grid.rows[row].cells[column].querySelector("a");
    if (link && !grid.rows[row].hidden && inShownColumn(link)) {
      [event.target.tabIndex, link.tabIndex] = [-1, 0];
      return link.focus();
    }
  }
});
