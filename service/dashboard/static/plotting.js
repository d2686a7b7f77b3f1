// Plotly in the page's colours. It is large, so it is loaded only once the page is up and has something to draw.

let library = null;

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads a little HTML in every label.
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const axis = (title, more = {}) => ({
  title: { text: plain(title), standoff: 8 },
  gridcolor: colour("line"),
  zeroline: false,
  automargin: true,
  ...more,
});

export const note = (text) => ({ text, xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false });

// Returns a function that hands the page's plot data to `drawAll` if it has changed, or in any case if forced.
export function plotter(drawAll) {
  let drawn = null;
  const update = (force = false) => {
    const text = document.getElementById("plot-data").textContent;
    if (text === drawn && !force) return;
    drawn = text;
    const data = JSON.parse(text);
    if (data) drawAll(data);
  };
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => update(true));
  return update;
}

export async function draw(element, traces, layout, onPoint) {
  await (library ??= loadLibrary());
  const first = !element.data;
  await Plotly.react(element, traces, { ...theme(element), ...layout }, {
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
    doubleClick: "autosize",
  });
  if (!first) return;
  new ResizeObserver(() => element.offsetParent && Plotly.Plots.resize(element)).observe(element);
  if (!onPoint) return;
  element.on("plotly_click", ({ points: [point] }) => point.customdata !== undefined && onPoint(point.customdata));
}

function theme(element) {
  return {
    // While this stays the same, Plotly keeps the zoom and the hidden traces across updates.
    uirevision: element.id,
    autosize: true,
    margin: { l: 8, r: 8, t: 24, b: 8 },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    font: { family: colour("sans"), size: 12, color: colour("muted") },
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("edge"), font: { color: colour("ink") } },
    modebar: { bgcolor: colour("card"), color: colour("edge"), activecolor: colour("ink") },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0 },
    // On a touch screen a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
}

function loadLibrary() {
  return new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "/static/plotly.min.js", onload: resolve });
    script.onerror = () => {
      library = null;
      reject(new Error("Plotly could not be loaded."));
    };
    document.head.append(script);
  });
}
