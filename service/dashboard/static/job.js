import { request } from "./api.js";
import { keepLive, refresh } from "./live.js";
import { plotter } from "./plotting.js";
import { drawHistory, drawTradeoff } from "./tradeoff.js";

const byId = (id) => document.getElementById(id);
const openTrial = (number) => location.assign(`${location.pathname}/trials/${number}`);
let ranked = null;

const updatePlots = plotter(async ({ tradeoff, history }) => {
  await drawTradeoff(byId("tradeoff"), tradeoff, document.querySelector("[name=axis]:checked").value, openTrial);
  await drawHistory(byId("history"), history, openTrial);
  await updateImportances(tradeoff.points.length);
});
byId("axis").addEventListener("change", () => updatePlots(true));

// Importances take seconds on a large job, so while it runs they are asked for only when it has grown by a fifth.
async function updateImportances(trials) {
  const running = document.querySelector("[data-events]") !== null;
  if (ranked !== null && (trials === ranked || (running && trials < ranked * 1.2))) return;
  ranked = trials;
  const response = await fetch(`${location.pathname}/importances`).catch(() => null);
  if (response?.ok && !response.redirected) byId("importances").innerHTML = await response.text();
  else ranked = null;
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.opens) byId(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
});

for (const form of document.querySelectorAll("dialog form")) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { method, url } = form.dataset;
    const amounts = [...new FormData(form)].filter(([, value]) => value !== "").map(([name, value]) => [name, Number(value)]);
    const error = form.querySelector(".error");
    error.textContent = "";
    event.submitter.disabled = true;
    try {
      await request(method, url, form.querySelector("input") ? Object.fromEntries(amounts) : undefined);
      if (method === "DELETE") return location.assign("/");
      form.closest("dialog").close();
      refresh();
    } catch (problem) {
      error.textContent = problem.message;
    } finally {
      event.submitter.disabled = false;
    }
  });
}

keepLive(updatePlots);
