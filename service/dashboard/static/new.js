// The new-job form. Each control is named after the dotted path of its field in the request.
import { Problem, request } from "./api.js";
import { asCli, asCurl } from "./commands.js";
import { inFormWords, Question, readField } from "./fields.js";
import { showMessage } from "./messages.js";
import { Upload } from "./upload.js";

const form = document.getElementById("job");
const byId = (id) => document.getElementById(id);
const { flags, int8Runtimes, tokenPrefix } = JSON.parse(byId("form-data").textContent);
const uploads = Object.fromEntries(
  [...form.querySelectorAll("[data-upload]")].map((field) => [field.dataset.upload, new Upload(field, update, checkFit)]),
);
let submission = null;
let fleetQuery = null;
let wantedPrecision = byId("precision").value;

const chosen = (name) => form.querySelector(`[name=${name}]:checked`).value;
const hubName = () => (chosen("source") === "hub" ? (attempt(byId("hub")).value ?? "") : null);

// A field's value, or what must be asked about it.
function attempt(control) {
  try {
    return { value: readField(control) };
  } catch (error) {
    if (error instanceof Question) return { question: error.message };
    throw error;
  }
}

function checkFit() {
  const { model, ...data } = uploads;
  return Promise.all(Object.values(data).map((upload) => upload.checkAgainst(hubName() === null ? model.id : null)));
}

function read() {
  const job = {};
  for (const [field, upload] of Object.entries(uploads)) if (upload.id) job[field] = upload.id;
  if (hubName() !== null && hubName() !== uploads.model.name) delete job.model;
  for (const control of form.querySelectorAll("[data-field]:enabled")) {
    const value = valueOf(control);
    if (value === undefined) continue;
    const keys = control.name.split(".");
    keys.slice(0, -1).reduce((part, key) => (part[key] ??= {}), job)[keys.at(-1)] = value;
  }
  return job;
}

// Undefined for a control at its default, so that the commands stay short.
function valueOf(control) {
  if (control.type === "checkbox") return String(control.checked) === control.dataset.default ? undefined : control.checked;
  return control.value === control.dataset.default ? undefined : attempt(control).value;
}

// Float while the runtime, the device or the dtype has no int8, and the user's own choice again once it has.
function matchPrecision() {
  const [runtime, device, dtype] = ["runtime", "device", "dtype"].map((name) => byId(`latency.${name}`).value);
  const hasInt8 = int8Runtimes.includes(runtime) && device === "cpu" && dtype === "float32";
  for (const option of byId("precision").options) option.disabled = !hasInt8 && option.value !== "float";
  byId("precision").value = hasInt8 ? wantedPrecision : "float";
}

function update() {
  matchPrecision();
  for (const part of form.querySelectorAll("[data-when]")) {
    const [name, values] = part.dataset.when.split("=");
    part.hidden = !values.split("|").includes(chosen(name));
    for (const control of part.querySelectorAll("input")) control.disabled = part.hidden;
  }
  for (const kind of ["size_mb", "max_drop"]) byId(`goal.${kind}`).required = chosen("kind") === kind;
  const hub = hubName();
  const named = hub === null ? uploads : { ...uploads, model: { name: hub || "timm:NAME", hub: hub || "timm:NAME" } };
  byId("command").querySelector("pre").textContent =
    chosen("syntax") === "cli" ? asCli(read(), named, flags, tokenPrefix) : asCurl(read(), named, tokenPrefix !== null);
}

// Says before the job starts if nothing that is connected could serve it.
async function checkFleet() {
  const { device = "", timed_on = "", latency = {} } = read();
  const asked = (fleetQuery = String(new URLSearchParams({ device, timed_on, runtime: byId("latency.runtime").value, latency_device: latency.device ?? "cpu" })));
  const notice = await request("GET", `/new/waiting?${asked}`).catch(() => null);
  if (asked !== fleetQuery) return;
  byId("waiting").hidden = !notice;
  showMessage(byId("waiting").firstElementChild, notice ? `The job would not start yet. ${notice}` : "");
}

function showError(field, message) {
  const slots = [...form.querySelectorAll("[data-error]")].filter((slot) => !slot.closest("[hidden]"));
  const fits = slots.filter((slot) => `${field}.`.startsWith(`${slot.dataset.error}.`));
  const slot = fits.sort((a, b) => b.dataset.error.length - a.dataset.error.length)[0] ?? byId("form-error");
  const control = slot.closest(".field")?.querySelector("input, select, textarea");
  if (!slot.textContent) showMessage(slot, inFormWords(control, message));
  slot.closest("details")?.setAttribute("open", "");
  control?.setAttribute("aria-invalid", "true");
}

function questions() {
  const errors = [...form.querySelectorAll("[data-field]:enabled, #hub:enabled")]
    .map((control) => ({ field: control.name, detail: attempt(control).question }))
    .concat(Object.entries(uploads).map(([field, { misfit }]) => ({ field, detail: misfit })))
    .filter(({ detail }) => detail);
  if (hubName() === null && !uploads.model.id) errors.push({ field: "model", detail: "Choose a model." });
  if (!uploads.dataset.id) errors.push({ field: "dataset", detail: "Choose the data to repair and fine-tune with." });
  for (const field of ["validation", "test"]) {
    if (uploads[field].name && !uploads[field].id) errors.push({ field, detail: "Choose another file." });
  }
  return errors;
}

async function submit() {
  await Promise.all(Object.values(uploads).map((upload) => upload.sending));
  await checkFit();
  const errors = questions();
  if (errors.length) throw new Problem({ detail: "", errors });
  const job = read();
  job.model ??= await request("POST", "/api/v1/models", { name: hubName() }).then(
    (model) => model.id,
    (problem) => Promise.reject(new Problem({ detail: "", errors: [{ field: "model", detail: problem.errors[0]?.detail ?? problem.message }] })),
  );
  // The same request keeps its key, so sending it again after a lost answer makes no second job.
  const body = JSON.stringify(job);
  if (submission?.body !== body) submission = { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const created = await request("POST", "/api/v1/jobs", job, { headers: { "Idempotency-Key": submission.key } });
  // Back then leads to the form as it was sent.
  history.replaceState(null, "", `/new?from=${created.id}`);
  location.assign(`/jobs/${created.id}`);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  // An upload's own error stays until another file is chosen.
  for (const slot of form.querySelectorAll(".error")) if (!slot.closest("[data-upload]")) slot.textContent = "";
  for (const control of form.querySelectorAll("[aria-invalid]:not([type=file])")) control.removeAttribute("aria-invalid");
  byId("start").disabled = true;
  try {
    await submit();
  } catch (problem) {
    for (const { field, detail } of problem.errors?.length ? problem.errors : [{ field: "", detail: problem.message }]) {
      showError(field, detail);
    }
    form.querySelector("[aria-invalid]:enabled")?.focus();
  } finally {
    byId("start").disabled = false;
  }
});
byId("precision").addEventListener("input", ({ target }) => (wantedPrecision = target.value));
form.addEventListener("input", update);
for (const source of form.elements.source) source.addEventListener("change", checkFit);
for (const id of ["device", "timed_on", "latency.runtime", "latency.device"]) byId(id).addEventListener("change", checkFleet);
update();
checkFit();
checkFleet();
byId("start").disabled = false;
// An error of a job that failed links to the field that mends it.
const linked = byId(decodeURIComponent(location.hash.slice(1)));
linked?.closest("details")?.setAttribute("open", "");
linked?.focus();
