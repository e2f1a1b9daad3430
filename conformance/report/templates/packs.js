// The parts of the page that are stored compressed.
async function unpack(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

async function unfold(script) {
  const markup = await unpack(script);
  if (script.isConnected) script.outerHTML = markup;
}

function html(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function link(href, text) {
  return Object.assign(html("a", text), { href });
}
