// What a query matches: names, word by word, or an error message that was pasted.
const RUN_OF_WORDS = 5;
const SYNONYMS = { bfloat16: "bf16", float16: "fp16", half: "fp16", float32: "fp32", gpu: "cuda", tpu: "xla", amp: "autocast" };

// So that LayerNorm finds layer_norm.
function searchable(text) {
  return text.toLowerCase().replaceAll("_", "");
}

function isMessage(topic) {
  return /^m\d/.test(topic);
}

// For each word of a query, a test of whether a text has it in any spelling.
function wordTests(query) {
  return query.split(/\s+/).filter(Boolean).map((word) => {
    const name = searchable(word).replace(/^(torch\.|nn\.|functional\.|f\.|aten::?)+|\(\)$/g, "");
    const spellings = [name, name.replace(/(?<=norm)\dd$/, ""), ...(Object.hasOwn(SYNONYMS, name) ? [SYNONYMS[name]] : [])];
    return (text) => spellings.some((spelling) => text.includes(spelling));
  });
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

// Returns a test of a cell's own text together with some topics: its findings and its error messages.
function searchFor(query) {
  const [words, isQuoted] = [wordTests(query), quotedIn(query)];
  const quoted = new Set(Object.keys(facts.texts).filter((topic) => isMessage(topic) && isQuoted(facts.texts[topic])));
  if (quoted.size) return (_, topics) => topics.some((topic) => quoted.has(topic));
  const texts = Object.entries(facts.texts).map(([topic, text]) => [topic, searchable(text)]);
  const topicsWith = words.map((isIn) => new Set(texts.filter(([, text]) => isIn(text)).map(([topic]) => topic)));
  return (text, topics) => words.every((isIn, at) => isIn(text) || topics.some((topic) => topicsWith[at].has(topic)));
}
