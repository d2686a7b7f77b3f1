// The job page's two plots.
import { axis, colour, draw, note, plain } from "./plotting.js";

const STAGES = [
  { name: "Repaired", symbol: "circle", size: 7, tone: "slate", opacity: 0.65 },
  { name: "Fine-tuned", symbol: "diamond", size: 9, tone: "blue", opacity: 1 },
];

export function drawTradeoff(element, data, cost, onPoint) {
  const points = data.points.filter((point) => point[cost] !== null);
  const label = plain(data.label);
  const trace = (name, chosen, marker, more = {}) => ({
    name,
    marker,
    mode: "markers",
    x: chosen.map((point) => point[cost]),
    y: chosen.map((point) => point.metric),
    customdata: chosen.map((point) => point.number),
    hovertext: chosen.map((point) => describe(point, label)),
    hoverinfo: "text",
    ...more,
  });
  const captioned = (text, textposition) => ({ mode: "markers+text", text, textposition, textfont: { color: colour("ink") } });
  const front = points.filter((point) => point.front).sort((a, b) => a[cost] - b[cost]);
  const int8 = data.int8 ? [data.int8] : [];
  const traces = [
    ...STAGES.map(({ name, symbol, size, tone, opacity }, stage) =>
      trace(name, points.filter((point) => Number(point.fine_tuned) === stage), { symbol, size, opacity, color: colour(tone) }),
    ),
    trace("Front", front, { symbol: "circle-open", size: 16, color: colour("bar"), line: { width: 1.5 } }, {
      mode: data.front_axes.includes(cost) ? "lines+markers" : "markers",
      line: { color: colour("bar"), width: 1.5 },
    }),
    trace("Uniform cut", points.filter((point) => point.uniform), { symbol: "triangle-up-open", size: 19, color: colour("ink"), line: { width: 1.5 } }),
    ...int8.map((point) => trace(point.name, [point], { symbol: "x", size: 12, color: colour("red") }, captioned(point.name, "bottom center"))),
    trace("Best", points.filter((point) => point.number === data.best), {
      symbol: "star", size: 17, color: colour("gold"), line: { color: colour("ink"), width: 1 },
    }, captioned("Best", "top center")),
    trace("Dense", [data.dense], { symbol: "cross", size: 12, color: colour("ink") }, captioned("Dense", "top center")),
  ];
  const [x, y] = goalBounds(data, cost, [data.dense, ...int8, ...points]);
  return draw(element, traces, {
    // Not `range`: Plotly lets a range that changes with the data override the user's zoom.
    xaxis: axis(data.axes[cost], { autorangeoptions: { include: x.range }, uirevision: cost }),
    yaxis: axis(data.label, { autorangeoptions: { include: y.range } }),
    shapes: x.limited || y.limited ? [goalRegion(x.goal, y.goal, cost === "speedup" ? "top right" : "top left")] : [],
    annotations: points.length ? [] : [note("No trial has finished yet.")],
  }, onPoint);
}

// For each axis: the range that shows every point and the goal's limit, and the part of it that meets the goal.
function goalBounds(data, cost, points) {
  return [[cost, cost === "speedup"], ["metric", data.higher_is_better]].map(([name, higherIsBetter]) => {
    const limit = data.goal[name];
    const values = [...points.map((point) => point[name]), limit].filter((value) => value !== null);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const margin = (high - low || Math.abs(high) || 1) * 0.1;
    const range = [low - margin, high + margin];
    const goal = limit === null ? range : higherIsBetter ? [limit, range[1]] : [range[0], limit];
    return { range, goal: [...goal], limited: limit !== null };
  });
}

function goalRegion([x0, x1], [y0, y1], textposition) {
  return {
    type: "rect",
    layer: "below",
    x0, x1, y0, y1,
    fillcolor: `${colour("bar")}1a`,
    line: { color: colour("bar"), width: 1, dash: "dot" },
    label: { text: "Goal", textposition, padding: 5, font: { color: colour("accent") } },
  };
}

function describe(point, label) {
  const title = point.number === undefined ? `<b>${point.name}</b>` : `<b>Trial ${point.number}</b> · ${STAGES[Number(point.fine_tuned)].name}`;
  const costs = [
    [point.divergence ?? null, 4, " divergence"],
    [point.speedup, 2, point.predicted ? "x speed-up, predicted" : "x speed-up"],
    [point.latency_ms, 3, point.predicted ? " ms, predicted" : " ms"],
    [point.macs, 1, "% of the MACs"],
    [point.params, 1, "% of the parameters"],
    [point.size_mb, 3, " MB"],
  ]
    .filter(([value]) => value !== null)
    .map(([value, digits, words]) => value.toFixed(digits) + words);
  return [title, `${label} ${point.metric?.toPrecision(4)}`, ...costs, point.precision].filter(Boolean).join("<br>");
}

export function drawHistory(element, { label, points }, onPoint) {
  const [unit, seconds] = points.at(-1)?.seconds > 180 ? ["Minutes", 60] : ["Seconds", 1];
  const time = (point) => point.seconds / seconds;
  const records = points.filter((point, index) => point.record !== points[index - 1]?.record || point === points.at(-1));
  const traces = [
    {
      name: "Trial",
      x: points.map(time),
      y: points.map((point) => point.score),
      customdata: points.map((point) => point.number),
      mode: "markers",
      // The dots are only the line's backdrop. Plotly draws an even sample of those in view, so zooming in shows all.
      marker: { color: colour("slate"), size: 5, opacity: 0.65, maxdisplayed: 300 },
      hovertemplate: "Trial %{customdata}: %{y:.4g}<extra></extra>",
    },
    {
      name: "Best so far",
      x: records.map(time),
      y: records.map((point) => point.record),
      mode: "lines",
      line: { color: colour("bar"), width: 2.5, shape: "hv" },
      hoverinfo: "skip",
    },
  ];
  return draw(element, traces, {
    xaxis: axis(unit, { rangemode: "tozero", uirevision: unit, visible: points.length > 0 }),
    yaxis: axis(label, { visible: points.length > 0 }),
    showlegend: false,
    annotations: points.length ? [] : [note("No trial has finished yet.")],
  }, onPoint);
}
