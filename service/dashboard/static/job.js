import { request } from "./api.js";
import { inFormWords, Question, readField } from "./fields.js";
import { keepLive, pause, refresh } from "./live.js";
import { plotter } from "./plotting.js";
import { drawHistory, drawTradeoff } from "./tradeoff.js";

const byId = (id) => document.getElementById(id);
const openTrial = (number) => location.assign(`${location.pathname}/trials/${number}`);
let ranked = null;
let drawing = null;
let ranking = null;

const updatePlots = plotter((data) => (drawing = Promise.allSettled([drawing]).then(() => drawAll(data))));
byId("axis").addEventListener("change", () => updatePlots(true));

async function drawAll({ tradeoff, history }) {
  await drawTradeoff(byId("tradeoff"), tradeoff, document.querySelector("[name=axis]:checked").value, openTrial);
  await drawHistory(byId("history"), history, openTrial);
  ranking = Promise.allSettled([ranking]).then(() => updateImportances(tradeoff.points.length));
}

// Importances take seconds on a large job, so while it runs they are asked for only when it has grown by a fifth.
async function updateImportances(trials) {
  const running = document.querySelector("[data-events]") !== null;
  if (ranked !== null && (trials === ranked || (running && trials < ranked * 1.2))) return;
  ranked = trials;
  const response = await fetch(`${location.pathname}/importances`).catch(() => null);
  if (response?.ok && !response.redirected) byId("importances").innerHTML = await response.text();
  else ranked = null;
}

// A request that arrived after the deletion would be answered with "not found".
async function settle() {
  await Promise.allSettled([pause(), drawing]);
  await ranking;
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.opens) byId(target.dataset.opens).showModal();
  if ("closes" in target.dataset) target.closest("dialog").close();
});

function bodyOf(form) {
  const given = [...form.querySelectorAll("input, select")].map((control) => [control.name, readField(control)]);
  if (form.parentElement.id !== "extend") return given.length ? Object.fromEntries(given) : undefined;
  // Zero more of one limit is none of it.
  const amounts = given.filter(([, more]) => more);
  if (!amounts.length) throw new Question("Enter more minutes or more trials, above 0.");
  return Object.fromEntries(amounts);
}

for (const form of document.querySelectorAll("dialog form")) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { method, url } = form.dataset;
    const error = form.querySelector(".error");
    error.textContent = "";
    event.submitter.disabled = true;
    try {
      if (method === "DELETE") await settle();
      const answer = await request(method, url, bodyOf(form));
      if (method === "DELETE") return location.assign("/");
      if (form.parentElement.id === "convert") return location.assign(`/jobs/${answer.id}`);
      form.closest("dialog").close();
      refresh();
    } catch (problem) {
      const [first] = problem.errors ?? [];
      error.textContent = first ? inFormWords(form.elements[first.field], first.detail) : problem.message;
      refresh();
    } finally {
      event.submitter.disabled = false;
    }
  });
}

keepLive(updatePlots);
