// Opens the cell that the address names.
const panel = document.getElementById("panel");

function reproOf(script) {
  const address = `data:text/x-python;charset=utf-8,${encodeURIComponent(script)}`;
  const download = Object.assign(html("a", "Download repro.py"), { href: address, download: "repro.py" });
  const listing = html("details", html("summary", "Show the script"), html("pre", script));
  return [html("h3", "Repro"), html("p", download, ". It needs only torch and the kernel's own package."), listing];
}

function decoded(fragment) {
  try {
    return decodeURIComponent(fragment.slice(1));
  } catch {
    return fragment.slice(1);
  }
}

// A bare cell id stands for its newest environment, and a version for the first environment that has it.
function cellNamed(name) {
  const named = records.filter((record) => ["cell", "operator"].includes(record.kind) && name.startsWith(record.op));
  const ofVersion = named.filter((cell) => `${idOf(cell)}@${cell.torch}` === name);
  const exact = named.filter((cell) => anchorOf(cell) === name);
  const bare = named.filter((cell) => idOf(cell) === name).reverse();
  return exact[0] ?? [...ofVersion, ...bare].find((cell) => !is(cell, "not_run")) ?? ofVersion[0] ?? bare[0];
}

function reportLost(name) {
  const lost = document.getElementById("lost");
  lost.hidden = !name || name === "closed" || name in VIEWS || document.getElementById(name) !== null;
  const other = cellNamed(name.replace(/@[^@]*$/, ""));
  lost.replaceChildren(`This table has no cell ${name}.`, ...(other ? [" ", link(hrefOf(other), "Open it in another version.")] : []));
  if (!lost.hidden) lost.scrollIntoView({ block: "center" });
}

async function detailsOf(cell) {
  await parsed;
  const pack = [...document.querySelectorAll(".pack")].find((each) => recordsOf(each).includes(cell));
  return (await (pack.unpacked ??= unpack(pack)))[recordsOf(pack).indexOf(cell)];
}

async function openCell() {
  const hash = location.hash;
  const cell = cellNamed(decoded(hash));
  reportLost(cell ? "" : decoded(hash));
  if (!cell) return panel.close();
  const [markup, bulk] = await detailsOf(cell);
  if (hash !== location.hash) return;
  panel.innerHTML = markup;
  const article = panel.firstElementChild;
  article.querySelector("h2").id = "panel-title";
  if (bulk?.errors.length) article.append(...plot(bulk));
  if (bulk?.stack) article.append(html("h3", "Stack"), html("pre", bulk.stack));
  if (bulk?.script) article.append(...reproOf(bulk.script));
  addCopyButtons(article);
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
}

// Closing is a step of its own, so Back opens the cell again.
function closeCell(event) {
  event.preventDefault();
  history.pushState(null, "", location.pathname + location.search);
  panel.close();
}

panel.addEventListener("click", (event) => (event.target === panel || event.target.matches(".close")) && closeCell(event));
panel.addEventListener("cancel", closeCell);
