import { keepLive } from "./live.js";
import { axis, colour, draw, note, plotter } from "./plotting.js";

function drawCurves(curves) {
  const traces = curves.map(({ number, steps, losses }, index) => ({
    name: `Trial ${number}`,
    x: steps,
    y: losses,
    mode: steps.length > 1 ? "lines" : "markers",
    line: { color: colour(index ? "blue" : "bar"), dash: index ? "dash" : "solid", width: 2 },
    hovertemplate: "Step %{x}: %{y:.4g}",
  }));
  const visible = curves.some((curve) => curve.steps.length);
  const absent = curves.some((curve) => curve.training) ? "The curve grows with each slice that ends." : "Not fine-tuned: only the better trials are.";
  draw(document.getElementById("curve"), traces, {
    xaxis: axis("Step", { visible }),
    yaxis: axis("Distillation loss", { visible, rangemode: "tozero" }),
    showlegend: curves.length > 1,
    annotations: visible ? [] : [note(absent)],
  });
}

keepLive(plotter(drawCurves));
