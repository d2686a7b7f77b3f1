// A job request as the shell commands that make it.

const quote = (word) => (/^[\w./:=@+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const continued = (lines) => lines.join(" \\\n  ");
// Or a shell command would take the name for an option.
const path = (name) => (name.startsWith("-") ? `./${name}` : name);
const FILES = { dataset: "--data", validation: "--val", test: "--test" };

export function asCli(job, uploads, flags, tokenPrefix) {
  const lines = [`prunery run ${quote(path(uploads.model.name ?? "model.pt2"))}`];
  for (const [field, flag] of Object.entries(FILES)) {
    const name = uploads[field].name ?? (field === "dataset" ? "train.npz" : null);
    if (name) lines.push(`${flag} ${quote(path(name))}`);
  }
  for (const [field, flag] of flags) {
    const value = field.split(".").reduce((part, key) => part?.[key], job);
    if (value === undefined) continue;
    if (typeof value === "boolean") lines.push(value ? `--${flag}` : `--no-${flag}`);
    else for (const word of words(value)) lines.push(`--${flag} ${quote(word)}`);
  }
  const command = continued([...lines, `--server ${quote(location.origin)}`, "--out pruned"]);
  return tokenPrefix ? `${tokenPrefix} \\\n${command}` : command;
}

function words(value) {
  if (Array.isArray(value)) return typeof value[0] === "number" ? [value.join(",")] : value;
  if (typeof value === "object") return Object.entries(value).map(([key, item]) => `${key}=${item}`);
  return [String(value)];
}

export function asCurl(job, uploads, needsToken) {
  const curl = (resource, ...lines) =>
    continued([
      `curl ${quote(`${location.origin}/api/v1/${resource}`)}`,
      ...(needsToken ? ['-H "Authorization: Bearer ${PRUNERY_TOKEN:?Set it to your token}"'] : []),
      ...lines,
    ]);
  const json = (body) => ["-H 'Content-Type: application/json'", `-d ${quote(JSON.stringify(body, null, 1).replace(/\n */g, " "))}`];
  const commands = [];
  const ids = {};
  for (const [field, resource, example] of [["model", "models", "model.pt2"], ["dataset", "datasets", "train.npz"]]) {
    if (job[field]) continue;
    ids[field] = `${field.toUpperCase()}_ID`;
    const { hub } = uploads[field];
    commands.push(`# Answers with the ${ids[field]}\n${curl(resource, ...(hub ? json({ name: hub }) : [`-F file=@${example}`]))}`);
  }
  return [...commands, curl("jobs", ...json({ ...ids, ...job }))].join("\n\n");
}
