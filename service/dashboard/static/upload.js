// One file field of the new-job form. A file is sent as soon as it is chosen, and its analysis is followed.
import { Problem, request } from "./api.js";
import { showMessage } from "./messages.js";

const ANALYSIS_POLL_MS = 700;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export class Upload {
  constructor(field, onChange, onRead) {
    this.field = field;
    this.onChange = onChange;
    this.onRead = onRead;
    this.input = field.querySelector("input[type=file]");
    this.drop = field.querySelector(".drop");
    this.url = `/api/v1/${field.dataset.resource}`;
    // "Run again" fills these in with the earlier job's upload.
    this.id = field.dataset.id ?? null;
    this.name = field.dataset.name ?? null;
    this.sending = null;
    this.attempt = null;
    this.misfit = null;
    this.checks = 0;
    const takeFile = () => this.input.files[0] && this.choose(this.input.files[0]);
    this.input.addEventListener("change", takeFile);
    // On a slow line a file can be chosen before this script has arrived.
    queueMicrotask(takeFile);
    this.remove = field.querySelector(".drop button");
    this.remove?.addEventListener("click", () => this.clear());
    for (const name of ["dragenter", "dragleave", "drop"]) {
      this.input.addEventListener(name, () => this.drop.classList.toggle("over", name === "dragenter"));
    }
  }

  choose(file) {
    const body = new FormData();
    body.append("file", file);
    this.send(file.name, body);
    // Or choosing the same file again, once it is corrected, would fire no event.
    this.input.value = "";
  }

  send(name, body) {
    this.attempt?.abort();
    this.attempt = new AbortController();
    const { signal } = this.attempt;
    const fail = (problem) => signal.aborted || this.refuse(problem);
    const onProgress = (share) => this.show(`Uploading, ${Math.floor(share * 100)}%`, share);
    [this.id, this.name] = [null, name];
    this.showError(null);
    onProgress(0);
    this.sending = request("POST", this.url, body, { signal, onProgress }).then((upload) => {
      this.id = upload.id;
      this.onChange();
      this.follow(upload, signal).catch(fail);
    }, fail);
    this.onChange();
  }

  async follow(upload, signal) {
    while (upload.status === "analysing") {
      this.show("Uploaded. A worker is reading it; you need not wait.");
      await new Promise((resolve) => setTimeout(resolve, ANALYSIS_POLL_MS));
      try {
        upload = await request("GET", `${this.url}/${upload.id}`, undefined, { signal });
      } catch (problem) {
        // The file is on the server, so an outage is no reason to ask for it again.
        if (signal.aborted || (problem.status >= 400 && problem.status < 500)) throw problem;
      }
    }
    if (upload.error) throw new Problem(upload.error);
    const { macs, params, rows } = upload.summary;
    const facts = [[macs, "MACs"], [params, "parameters"], [rows, "samples"]].filter(([count]) => Number.isFinite(count));
    this.showError(null);
    this.show(["✓ Ready", ...facts.map(([count, noun]) => `${compact.format(count)} ${noun}`)].join(" · "));
    this.onRead();
  }

  // Asks whether this data fits the model, and says so at the field. A check that cannot be made objects to nothing.
  async checkAgainst(model) {
    const [dataset, mine] = [this.id, ++this.checks];
    const url = `/new/misfit?${new URLSearchParams({ model, dataset })}`;
    const misfit = model && dataset ? await request("GET", url).catch(() => null) : null;
    if (mine !== this.checks || dataset !== this.id || misfit === this.misfit) return;
    const state = this.drop.querySelector("small");
    if (!this.misfit) this.stateIfFitting = state.textContent;
    state.textContent = misfit ? "Does not fit the model" : this.stateIfFitting;
    this.showError(misfit);
    this.misfit = misfit;
  }

  showError(message) {
    const slot = this.field.querySelector(".error");
    this.misfit = null;
    if (message) showMessage(slot, message);
    else slot.replaceChildren();
    this.input.ariaInvalid = message ? "true" : null;
  }

  clear() {
    this.attempt?.abort();
    [this.id, this.name] = [null, null];
    this.show(this.field.dataset.hint);
    this.drop.classList.remove("filled");
    this.showError(null);
    this.input.focus();
    this.onChange();
  }

  refuse(problem) {
    this.id = null;
    this.show("Choose another file");
    this.drop.classList.remove("filled");
    this.showError(problem.message);
    this.onChange();
  }

  show(state, share) {
    const progress = this.field.querySelector("progress");
    this.drop.classList.add("filled");
    this.drop.querySelector("strong").textContent = this.name ?? "Drop a file, or browse";
    if (this.remove) this.remove.hidden = this.name === null;
    this.drop.querySelector("small").textContent = state;
    progress.hidden = share === undefined;
    progress.value = share ?? 0;
  }
}
