// A server's message as the pages show it: backticks mark code, and indented lines are a block to copy.

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function showMessage(slot, message) {
  const parts = message.split(/((?:^ {4}.*\n?)+)/m);
  slot.replaceChildren(...parts.flatMap((part, index) => (index % 2 ? [snippet(part)] : prose(part))));
}

function prose(text) {
  return text.split("`").map((piece, index) => (index % 2 ? element("code", { textContent: piece }) : piece));
}

function snippet(lines) {
  const button = element("button", { type: "button", className: "button small", textContent: "Copy" });
  button.dataset.copy = "";
  const block = element("div", { className: "snippet" });
  block.append(button, element("pre", { textContent: lines.replace(/^ {4}/gm, "").trimEnd() }));
  return block;
}
