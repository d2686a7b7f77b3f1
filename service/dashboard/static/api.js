// Requests to the REST API. A refusal is thrown as a Problem, with the server's cause and remedy.

export class Problem extends Error {
  constructor({ detail, remedy = "", errors = [], status = 0 }) {
    super(`${detail} ${remedy}`.trim());
    this.errors = errors;
    // 0 where no answer came.
    this.status = status;
  }
}

const UNREACHABLE = { detail: "The server does not answer.", remedy: "Check that it is running, and try again." };

// What a request needs, beside the login cookie, in order to change anything.
export function csrfHeader() {
  const csrf = document.cookie.match(/(?:^|; )prunery_csrf=([^;]+)/);
  return csrf ? { "X-CSRF-Token": csrf[1] } : {};
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
export function request(method, url, body, { headers = {}, onProgress, signal } = {}) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open(method, url);
    xhr.responseType = "json";
    for (const [name, value] of Object.entries({ ...csrfHeader(), ...headers })) xhr.setRequestHeader(name, value);
    if (onProgress) xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onload = () => {
      if (xhr.status < 400) resolve(xhr.response);
      else reject(new Problem({ detail: `The server answered with status ${xhr.status}.`, ...xhr.response, status: xhr.status }));
    };
    xhr.onerror = () => reject(new Problem(UNREACHABLE));
    xhr.onabort = () => reject(signal?.reason ?? new Problem(UNREACHABLE));
    signal?.throwIfAborted();
    signal?.addEventListener("abort", () => xhr.abort());
    if (body === undefined || body instanceof FormData) return xhr.send(body);
    xhr.setRequestHeader("Content-Type", "application/json");
    xhr.send(JSON.stringify(body));
  });
}
