// What a query matches: names, word by word, or an error message that was pasted.
const RUN_OF_WORDS = 5;
const SYNONYMS = { bfloat16: "bf16", float16: "fp16", half: "fp16", float32: "fp32", gpu: "cuda", tpu: "xla", amp: "autocast" };
const OTHER_NAMES = { rotary: "rope", silumul: "swiglu", sdpa: "attention", attn: "attention" };

// So that LayerNorm finds layer_norm.
function searchable(text) {
  return text.toLowerCase().replaceAll("_", "");
}

// A test of whether a record has a word, in a name or in the text of a finding. Each distinct value is read once.
function holding(word) {
  const has = (text) => searchable(text).includes(word);
  const atStart = new RegExp(`(?<![a-z])${word.replace(/[^a-z0-9]/g, "\\$&")}`);
  const says = (text) => atStart.test(searchable(text)); // "norm" is not to find "subnormal"
  const readers = {
    op: (op) => has(`${op} ${facts.ops[op]?.about ?? ""}`),
    kernel: (kernel) => kernel !== "torch_opinfo" && has(kernel),
    dtype: has,
    autocast: (mode) => has(mode === "off" ? mode : mode && `autocast ${mode}`),
    device: has,
    edition: (number) => has(`${facts.editions[number].torch} ${facts.editions[number].hardware}`),
    texts: (texts) => texts.some(says),
    messages: (messages) => messages.some(says),
  };
  const found = Object.entries(readers).map(([name, read]) => [name, new Set(facts.records[name].values.filter(read))]);
  const some = found.filter(([, values]) => values.size);
  return some.length ? (record) => some.some(([name, values]) => values.has(record[name])) : null;
}

// A class such as LigerRMSNorm has an op's name inside its own, and may have a library's too.
function classNamed(word) {
  const own = word.split(".").at(-1);
  const names = [...distinct(cells, "op").map((op) => [searchable(op), op]), ...Object.entries(OTHER_NAMES)];
  const [[name, op] = []] = names.filter(([each]) => own.includes(each)).sort(([one], [other]) => other.length - one.length);
  const ofOp = cells.filter((cell) => cell.op === op);
  const libraries = distinct(cells, "kernel").map((kernel) => kernel.split("_")[0].toLowerCase());
  const library = libraries.find((each) => each !== "torch" && word.replace(name, " ").startsWith(each));
  return ofOp.length ? (record) => record.op === op && record.kernel.toLowerCase().startsWith(library ?? "") : null;
}

function wordTest(word) {
  const name = searchable(word).replace(/^(torch\.|nn\.|functional\.|f\.|aten::?)+|\(\)$/g, "");
  const spellings = new Set([name, name.replace(/(?<=norm)\dd$/, ""), ...(Object.hasOwn(SYNONYMS, name) ? [SYNONYMS[name]] : [])]);
  const tests = [...spellings].map(holding).filter(Boolean);
  return tests.length ? (record) => tests.some((test) => test(record)) : (classNamed(name) ?? (() => false));
}

// Figures and dtypes differ from one sighting of an error to the next.
function errorWords(text) {
  const words = text.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];
  return words.filter((word) => !/\d|^(half|float|double)$/.test(word));
}

// Returns a test of whether the query quotes a message.
function quotedIn(query) {
  const pasted = ` ${errorWords(query).join(" ")} `;
  return (message) => {
    const words = errorWords(message.replace(/^\w+: /, ""));
    const length = Math.min(RUN_OF_WORDS, words.length);
    for (let start = 0; length > 1 && start + length <= words.length; start++) {
      if (pasted.includes(` ${words.slice(start, start + length).join(" ")} `)) return true;
    }
    return false;
  };
}

// Returns a test of a record.
function searchFor(query) {
  if (!query.trim()) return () => true;
  const isQuoted = quotedIn(query);
  const quoted = new Set(facts.records.messages.values.filter((messages) => messages.some(isQuoted)));
  if (quoted.size) return (record) => quoted.has(record.messages);
  const tests = query.split(/\s+/).filter(Boolean).map(wordTest);
  return (record) => tests.every((test) => test(record));
}
