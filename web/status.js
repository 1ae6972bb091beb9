/**
 * Show the status that our nodes send as ComfyUI's progress text.
 *
 * ComfyUI puts that text on a node only if the node's own graph is in view, and reads it as HTML. Here it is
 * escaped, shown again when that graph comes into view, and shown under the node of each subgraph around it.
 */

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { boundsOf } from "./layout.js";
import { OUR_NODES } from "./node_types.js";

/** The room that a node needs for a few lines of status. */
export const STATUS_HEIGHT = 100;

const FAILED = "The last run failed.";
const CANCELLED = "The last run was cancelled.";

const PANEL_GAP = 6;
const LAYER_STYLE = "position: absolute; inset: 0; overflow: hidden; pointer-events: none";
const PANEL_STYLE = `position: absolute; transform-origin: 0 0; box-sizing: border-box; padding: 2px 10px 8px;
  border-radius: 8px; background: #232; color: #ddd; font: 12px/1.4 sans-serif; white-space: pre-wrap;
  overflow-wrap: anywhere`;
const TITLE_STYLE = "margin-top: 6px; font-weight: bold";

/** @type {Map<string, string>} The last text of each of our nodes, by its execution id. */
const texts = new Map();
/** @type {Map<LGraphNode, HTMLElement>} The panel of each subgraph's node that is in view. */
const panels = new Map();
const layer = element(LAYER_STYLE);

/** Start listening for status. */
export function watchStatus() {
  const { canvas } = app;
  canvas.canvas.parentElement.append(layer);
  api.addEventListener("progress_text", ({ detail }) => receive(detail));
  api.addEventListener("execution_start", () => markOutcome());
  api.addEventListener("execution_interrupted", () => markOutcome(CANCELLED));
  api.addEventListener("execution_error", () => markOutcome(FAILED));
  canvas.canvas.addEventListener("litegraph:set-graph", () => requestAnimationFrame(showAgain));

  const drawForeground = canvas.onDrawForeground;
  canvas.onDrawForeground = function (...args) {
    drawForeground?.apply(this, args);
    movePanels();
  };
}

/** Forget all status, since the nodes that sent it are gone. */
export function clearStatus() {
  texts.clear();
  buildPanels();
}

function receive(message) {
  const id = String(message.nodeId);
  if (message.isEscaped || !OUR_NODES.includes(nodesAlong(id).at(-1)?.type)) return;
  texts.set(id, message.text);
  buildPanels();
  // ComfyUI's own listener has put the text on the node already, but the page has not rendered it yet.
  if (asText(message.text) !== message.text) showOnNode(id, message.text);
}

/** End each status with how the last run ended, in place of a step that it cut short ("Loading..."). */
function markOutcome(outcome) {
  const isStale = (line) => [FAILED, CANCELLED].includes(line) || line.endsWith("...") || !line.trim();
  for (const [id, text] of texts) {
    const lines = [...text.split("\n").filter((line) => !isStale(line)), outcome].filter(Boolean);
    texts.set(id, lines.join("\n") || " "); // ComfyUI ignores an empty text.
  }
  showAgain();
}

function showAgain() {
  buildPanels();
  for (const [nodeId, text] of texts) showOnNode(nodeId, text);
}

function showOnNode(nodeId, text) {
  api.dispatchCustomEvent("progress_text", { nodeId, text: asText(text), isEscaped: true });
}

/** Escape what ComfyUI would turn into a tag, an entity or a link. */
function asText(text) {
  return text.replace(/[&<]|\[(?=\[)|:(?=\/\/)|(?<=www)\.|_(?=_LNK)/gi, (x) => `&#${x.charCodeAt(0)};`);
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

function buildPanels() {
  panels.clear();
  for (const [id, text] of texts) {
    const hosts = nodesAlong(id);
    const node = hosts.pop();
    const host = hosts.find((each) => each?.graph === app.canvas.graph);
    if (!node || !host) continue;
    if (!panels.has(host))
      panels.set(host, Object.assign(element(PANEL_STYLE), { className: "wan-sp-status" }));
    panels.get(host).append(element(TITLE_STYLE, node.title), element("", text));
  }
  layer.replaceChildren(...panels.values());
  movePanels();
}

/** Put each panel under its node, or over it if only there is it in view. */
function movePanels() {
  const { ds, graph } = app.canvas;
  for (const [host, panel] of panels) {
    const { left, right, top, bottom } = boundsOf(host);
    panel.hidden = host.graph !== graph;
    panel.style.width = `${right - left}px`;
    const [x, under] = ds.convertOffsetToCanvas([left, bottom + PANEL_GAP]);
    const [, over] = ds.convertOffsetToCanvas([left, top - PANEL_GAP - panel.offsetHeight]);
    const isCutOff = under + panel.offsetHeight * ds.scale > layer.offsetHeight;
    panel.style.transform = `translate(${x}px, ${isCutOff && over >= 0 ? over : under}px) scale(${ds.scale})`;
  }
}

function element(style, text = "") {
  const div = document.createElement("div");
  div.style.cssText = style;
  div.textContent = text;
  return div;
}
