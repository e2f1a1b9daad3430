// Opens the cell that the address names.
const panel = document.getElementById("panel");

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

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
function linkTo(name) {
  const links = name ? [...document.querySelectorAll(".grid a")] : [];
  const anchors = links.map((link) => decoded(link.getAttribute("href")));
  const ran = (anchor, index) => anchor.startsWith(`${name}@`) && !links[index].classList.contains("not_run");
  const ofVersion = (anchor) => anchor.startsWith(`${name}-`) && name.includes("@");
  const lone = (anchor, index) => `${anchor}@${links[index].closest("tr").dataset.torch}` === name;
  const places = [anchors.indexOf(name), anchors.findLastIndex(ran), anchors.findLastIndex((each) => each.startsWith(`${name}@`))];
  return links[[...places, anchors.findIndex(ofVersion), anchors.findIndex(lone)].find((index) => index >= 0)];
}

function reportLost(name) {
  const lost = document.getElementById("lost");
  lost.hidden = !name || name === "closed" || document.getElementById(name) !== null;
  const others = linkTo(name.replace(/@[^@]*$/, ""));
  const offer = others ? [" ", Object.assign(html("a", "Open it in another version."), { href: others.getAttribute("href") })] : [];
  lost.replaceChildren(`This table has no cell ${name}.`, ...offer);
  if (!lost.hidden) lost.scrollIntoView({ block: "center" });
}

async function openCell() {
  const link = linkTo(decoded(location.hash));
  reportLost(link ? "" : decoded(location.hash));
  if (!link) return panel.close();
  const anchor = decoded(link.getAttribute("href"));
  const summaries = link.closest(".block").nextElementSibling;
  const article = new DOMParser().parseFromString(summaries.textContent, "text/html").getElementById(anchor);
  article.querySelector("h2").id = "panel-title";
  panel.replaceChildren(article);
  if (!panel.open) panel.showModal();
  const bulk = (await unpack(summaries.nextElementSibling))[anchor];
  if (bulk?.errors.length) article.append(...plot(bulk));
  if (bulk?.stack) article.append(html("h3", "Stack"), html("pre", bulk.stack));
  if (bulk?.script) article.append(...reproOf(bulk.script));
  addCopyButtons(article);
}

panel.addEventListener("click", (event) => {
  if (event.target !== panel && !event.target.matches(".close")) return;
  event.preventDefault();
  panel.close();
});
panel.addEventListener("close", () => {
  if (!panel.open && linkTo(decoded(location.hash))) history.replaceState(null, "", location.pathname + location.search);
});
addEventListener("hashchange", openCell);
openCell();
