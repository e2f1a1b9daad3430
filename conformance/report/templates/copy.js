// A Copy button above each piece of code.
function addCopyButtons(root) {
  for (const code of root.querySelectorAll("pre")) {
    const button = Object.assign(document.createElement("button"), { className: "copy", textContent: "Copy" });
    button.addEventListener("click", async () => {
      getSelection().selectAllChildren(code); // so that the keyboard can copy it where the browser forbids us to
      await navigator.clipboard?.writeText(code.textContent).then(() => (button.textContent = "Copied"), () => {});
    });
    code.before(button);
  }
}

addCopyButtons(document.getElementById("findings"));
