/**
 * Show the last run's status under our nodes, or under the node of a subgraph around them, and its error.
 *
 * The panels lie over the canvas and are no part of the workflow. So they fit their text whatever the node's
 * size and renderer, and are neither saved nor undone.
 */

import { app } from "../../scripts/app.js";
import { boundsOf } from "./layout.js";
import { OUR_NODES } from "./node_types.js";
import { currentRun, watchRuns } from "./runs.js";

/** The room to leave under a node for the status of four GPUs. */
export const STATUS_HEIGHT = 120;

const OUTCOMES = { cancelled: "The run was cancelled.", failed: "The run failed." };
const MIN_WIDTH = 300;
const GAP = 6;

const layer = element("wan-sp-layer");
/** @type {Map<LGraphNode, HTMLElement>} The panel of each node that is in view. */
const panels = new Map();
/** @type {WeakSet<Run>} Those whose panels the user has closed. */
const closed = new WeakSet();
/** What the layer was built for. */
let shown = [];

/** Start to show the status. */
export function watchStatus() {
  const { canvas } = app;
  const href = new URL("status.css", import.meta.url);
  document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  canvas.canvas.parentElement.append(layer);
  watchRuns(build);

  const drawForeground = canvas.onDrawForeground;
  canvas.onDrawForeground = function (...args) {
    drawForeground?.apply(this, args);
    // Changing tabs, entering a subgraph, undoing and editing all end in a new picture.
    const now = subjects();
    if (now.length === shown.length && now.every((each, index) => each === shown[index])) movePanels();
    else build();
  };
}

function subjects() {
  return [currentRun(), ...sections().map(({ host }) => host)];
}

/** Return each status that belongs in this view, with the node to show it under, ordered by its file. */
function sections() {
  const found = [];
  for (const [id, status] of currentRun()?.nodes ?? []) {
    const nodes = nodesAlong(id);
    const host = nodes.find((node) => node?.graph === app.canvas.graph);
    if (host && OUR_NODES.includes(nodes.at(-1)?.type))
      found.push({ ...status, id, host, heading: status.file ?? nodes.at(-1).title });
  }
  return found.sort((a, b) => (`${a.heading} ${a.id}` < `${b.heading} ${b.id}` ? -1 : 1));
}

/** Return the node for each part of an execution id: the subgraphs' nodes, and then the node itself. */
function nodesAlong(executionId) {
  let graph = app.rootGraph;
  return executionId.split(":").map((id) => {
    const node = graph?.getNodeById(id);
    graph = node?.subgraph;
    return node;
  });
}

function build() {
  const run = currentRun();
  shown = subjects();
  panels.clear();
  for (const { host, heading, lines } of closed.has(run) ? [] : sections()) {
    if (!panels.has(host)) panels.set(host, closable("wan-sp-status", () => closed.add(run)));
    const isUnderWay = (line) => line.endsWith("...");
    const text = lines.filter((line) => !(run.outcome && isUnderWay(line))).join("\n");
    panels.get(host).append(element("wan-sp-heading", heading), element("", text));
  }
  if (run?.outcome in OUTCOMES)
    for (const panel of panels.values()) panel.append(element("wan-sp-heading", OUTCOMES[run.outcome]));
  layer.replaceChildren(...panels.values());

  if (run?.error) {
    // ComfyUI shows only which node failed, until asked.
    const banner = closable("wan-sp-error", () => delete run.error);
    banner.append(element("wan-sp-heading", "wan-sp"), element("", run.error));
    layer.append(Object.assign(banner, { role: "alert" }));
  }
  movePanels();
}

/** Put each panel under its node, or over it if only there is it in view, and clear of the others. */
function movePanels() {
  const { ds } = app.canvas;
  const placed = [];
  const byHeight = [...panels].sort(([a], [b]) => boundsOf(a).bottom - boundsOf(b).bottom);
  for (const [host, panel] of byHeight) {
    const bounds = boundsOf(host);
    const { left } = bounds;
    const right = Math.max(bounds.right, left + MIN_WIDTH);
    panel.style.width = `${right - left}px`;
    const height = panel.offsetHeight + GAP;
    const [under, over] = [bounds.bottom + GAP, bounds.top - height];
    const onScreen = (y) => ds.convertOffsetToCanvas([left, y]);
    const isCutOff = onScreen(under + height)[1] > layer.offsetHeight;
    let top = isCutOff && onScreen(over)[1] >= 0 ? over : under;
    for (const other of placed.sort((a, b) => a.top - b.top)) {
      if (other.left < right && left < other.right && other.top < top + height && top < other.bottom)
        top = other.bottom;
    }
    placed.push({ left, right, top, bottom: top + height });
    const [x, y] = onScreen(top);
    panel.style.transform = `translate(${x}px, ${y}px) scale(${ds.scale})`;
  }
}

function closable(className, onClose) {
  const button = Object.assign(document.createElement("button"), { ariaLabel: "Close" });
  button.addEventListener("click", () => {
    onClose();
    build();
  });
  const box = element(className);
  box.append(button);
  return box;
}

function element(className, textContent = "") {
  return Object.assign(document.createElement("div"), { className, textContent });
}
