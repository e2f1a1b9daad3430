// One small chart per tensor: its error on each profile, as a multiple of the floor, on a logarithmic axis.
const CHART = { width: 340, left: 112, right: 268, line: 15, top: 6, least: 0.1, most: 1000 };

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function times(ratio) {
  if (ratio === null) return "not finite";
  return `${ratio < 10 ? ratio.toFixed(1) : ratio < 1e5 ? Math.round(ratio).toLocaleString("en") : ratio.toExponential(0)}×`;
}

function isOver([, whole, part]) {
  return whole === null || part === null || whole > facts.limits.whole || part > facts.limits.part;
}

function position(ratio) {
  const share = Math.log((ratio ?? CHART.most) / CHART.least) / Math.log(CHART.most / CHART.least);
  return CHART.left + Math.min(1, Math.max(0.01, share)) * (CHART.right - CHART.left);
}

function bar(error, index, sizes) {
  const [profile, whole, part, relative] = error;
  const y = CHART.top + index * CHART.line;
  const inOneRow = isOver(error) && whole !== null && whole <= facts.limits.whole;
  const ratio = inOneRow ? part : whole;
  const more = isOver(error) ? `, worst part ${times(part)}, relative error ${relative ?? "not finite"}` : "";
  const tip = `${profile} (${sizes[profile] ?? ""}): ${times(whole)}${more}`;
  return svg(
    "g",
    { class: isOver(error) ? "over" : "within" },
    svg("title", {}, tip),
    svg("text", { x: CHART.left - 5, y: y + 10, "text-anchor": "end" }, profile),
    svg("rect", { x: CHART.left, y: y + 2, width: position(ratio) - CHART.left, height: 9 }),
    svg("text", { x: CHART.right + 5, y: y + 10 }, `${isOver(error) ? "✗ " : ""}${times(ratio)}${inOneRow ? " part" : ""}`),
  );
}

function chart(tensor, errors, sizes) {
  const bottom = CHART.top + errors.length * CHART.line;
  const guides = [[1, "floor"], [facts.limits.whole, "limit"], [100, "100×"]].map(([ratio, name]) =>
    svg(
      "g",
      { class: name === "limit" ? "guide limit" : "guide" },
      svg("line", { x1: position(ratio), x2: position(ratio), y1: 2, y2: bottom + 2 }),
      svg("text", { x: position(ratio) + (ratio === 1 ? 4 : -4), y: bottom + 13, "text-anchor": ratio === 1 ? "end" : "start" }, name),
    ),
  );
  const label = `${tensor}: ${errors.map(([profile, whole]) => `${profile} ${times(whole)}`).join(", ")}`;
  const bars = errors.map((error, index) => bar(error, index, sizes));
  const drawing = svg("svg", { viewBox: `0 0 ${CHART.width} ${bottom + 17}`, role: "img", "aria-label": label }, ...bars, ...guides);
  return html("figure", html("figcaption", tensor), drawing);
}

function glossary(op, errors, sizes) {
  const names = [...new Set(errors.flatMap(([, each]) => each.map(([profile]) => profile)))];
  const aim = (name) => (facts.ops[op]?.finds[name] ? `It is aimed at: ${facts.ops[op].finds[name]}.` : "");
  const terms = names.flatMap((name) => [html("dt", name), html("dd", `${sizes[name] ? `Sizes ${sizes[name]}. ` : ""}${aim(name)}`)]);
  return html("details", html("summary", "What each profile is"), html("dl", ...terms));
}

function plot({ op, errors, sizes, hidden, undrawn }) {
  const failingFirst = [...errors].sort(([, one], [, other]) => other.some(isOver) - one.some(isOver));
  const charts = html("div", ...failingFirst.map(([tensor, each]) => chart(tensor, each, sizes)));
  charts.className = "charts";
  const rule = `A profile is one test input. A sound kernel lands near 1×. The limit is ${facts.limits.whole}×, and ${facts.limits.part}× in a tensor's worst part: a row, single elements, or a bias.`;
  const leftOut = hidden.length ? [html("p", `Left out, since the kernel does not take their options: ${hidden.join(", ")}.`)] : [];
  if (undrawn) leftOut.push(html("p", `Not drawn: ${undrawn} more tensors, with smaller errors.`));
  return [html("h3", "Error against the rounding floor, by profile"), html("p", rule), ...leftOut, glossary(op, errors, sizes), charts];
}
