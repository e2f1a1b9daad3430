// What a query matches: names, word by word, or an error message that was pasted.
const RUN_OF_WORDS = 5;

// Figures and dtypes differ from one sighting of an error to the next.
function errorWords(text) {
  const words = text.toLowerCase().match(/[\p{L}\p{N}_]+/gu) ?? [];
  return words.filter((word) => !/\d|^(half|float|double)$/.test(word));
}

function quotes(pasted, message) {
  const words = errorWords(message.replace(/^\w+: /, ""));
  const length = Math.min(RUN_OF_WORDS, words.length);
  for (let start = 0; length > 1 && start + length <= words.length; start++) {
    if (pasted.includes(` ${words.slice(start, start + length).join(" ")} `)) return true;
  }
  return false;
}

// Returns a test of a cell's own text together with some topics: its findings and its error messages.
function searchFor(query, topicTexts) {
  const tokens = query.toLowerCase().split(/\s+/).filter(Boolean);
  const pasted = ` ${errorWords(query).join(" ")} `;
  const quoted = new Set(facts.messages.flatMap((message, index) => (quotes(pasted, message) ? [`m${index}`] : [])));
  if (quoted.size) return (_, topics) => topics.some((topic) => quoted.has(topic));
  return (text, topics) =>
    tokens.every((token) => text.includes(token) || topics.some((topic) => topicTexts[topic].includes(token)));
}
