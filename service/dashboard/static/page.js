// What every page has: copy buttons and logging out.
import { request } from "./api.js";

document.addEventListener("click", async (event) => {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const text = button.nextElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    // Browsers withhold the clipboard from plain HTTP on any host but localhost.
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

document.getElementById("log-out")?.addEventListener("click", async () => {
  await request("POST", "/logout").finally(() => location.assign("/login"));
});
