// What people type into a field, read as they meant it. Where that is unclear, reading throws a Question.

export class Question extends Error {}

const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
// A thousand in English, and one in German.
const AMBIGUOUS_COMMA = /^[1-9]\d{0,2},\d{3}$/;

const READERS = {
  // Not <input type=number>: Chromium drops a typed comma there, so 0,5 would be 5.
  number(text, asks) {
    if (AMBIGUOUS_COMMA.test(text)) throw new Question(`Write ${text.replace(",", "")} or ${text.replace(",", ".")}.`);
    return toNumber(text.replace(",", "."), asks);
  },
  sides: (text, asks) => words(unbracketed(text), /[\s,x×]+/i).map((word) => toNumber(word, asks)),
  decimals(text, asks) {
    const bare = unbracketed(text);
    if (words(bare, /\s+/).some((word) => /\d,\d/.test(word) && !word.includes("."))) {
      throw new Question("Write decimals with a point, and put a space after each comma: 0.5, 0.5, 0.5.");
    }
    return words(bare, /[\s,;]+/).map((word) => toNumber(word, asks));
  },
  lines: (text) => words(text, /\s*\n\s*/),
  pairs: (text, asks) =>
    Object.fromEntries(
      READERS.lines(text).map((line) => {
        const [, name, number] = line.match(/^(.*?)\s*=\s*([^=]*)$/) ?? [];
        return [name, READERS.number(number ?? "", asks)];
      }),
    ),
  answer: (text) => text === "true",
  device(text) {
    if (/^(cuda|gpu):\d+$/i.test(text)) throw new Question("A job cannot pick one card. Enter cuda, or a name like H100.");
    return /^gpus?$/i.test(text) ? "cuda" : text;
  },
  hub(text) {
    const name = text.replace(/^https:\/\/huggingface\.co\//, "hf:");
    if (name.includes(":")) return name;
    const choices = name.includes("/") ? `hf:${name}` : `timm:${name}, torchvision:${name} or hf:${name}`;
    throw new Question(`Say where it comes from: ${choices}.`);
  },
};

// Undefined for an empty field. `data-reads` names the reader, and `data-asks` says what the field takes.
export function readField({ value, required, dataset: { reads, asks } }) {
  // A space may be what is meant, as a delimiter or at the end of a prefix.
  const text = reads === "text" ? value : value.trim();
  if (text === "" && required) throw new Question(asks);
  if (text === "") return undefined;
  return reads in READERS ? READERS[reads](text, asks) : text;
}

// The server's own checks speak to people. Those of its types and limits speak of "Input" and patterns.
export const inFormWords = (control, detail) =>
  (/^(Input|String|List|Value) should /.test(detail) && control?.dataset.asks) || detail;

const words = (text, separator) => text.split(separator).filter(Boolean);
const unbracketed = (text) => text.replace(/^[[(](.*)[\])]$/, "$1");

function toNumber(word, asks) {
  if (!NUMBER.test(word) || !Number.isFinite(Number(word))) throw new Question(asks);
  return Number(word);
}
