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
  try {
    await request("POST", "/logout");
  } catch (problem) {
    const error = document.getElementById("log-out-error");
    // 401 means that the login had already ended.
    if (problem.status !== 401) return (error.textContent = `You are still logged in. ${problem.message}`);
  }
  location.assign("/login");
});
