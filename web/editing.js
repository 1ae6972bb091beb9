/**
 * Insert, replace and remove nodes.
 *
 * Links are moved, and not made anew. So they keep their reroutes, and a subgraph's node never sees a
 * promoted widget disconnected, at which it would forget the widget's value.
 */

import { app } from "../../scripts/app.js";
import { OUR_NODES } from "./node_types.js";

/** The property by which a file name's pattern, such as %VAELoader.vae_name%, finds a node. */
const SEARCH_NAME = "Node name for S&R";
/** The properties that name the pack which a node comes from. */
const PACK_PROPERTIES = ["cnr_id", "aux_id", "ver"];

/** Run `edit` as one step of the undo history. */
export function asOneChange(edit) {
  app.extensionManager.workflow.activeWorkflow?.changeTracker?.captureCanvasState?.();
  app.canvas.emitBeforeChange();
  try {
    edit();
  } finally {
    // The order is saved with the workflow, so a later update of it would be a step of its own.
    for (const graph of allGraphs()) graph.updateExecutionOrder();
    app.canvas.emitAfterChange();
    app.canvas.setDirty(true, true);
  }
}

/** Put a new node between one of `source`'s outputs and all that it feeds, and return it. */
export function insertAfter(source, slot, type) {
  const node = LiteGraph.createNode(type);
  node.mode = source.mode;
  node.pos = [...source.pos];
  source.graph.add(node);
  attachOutput(node, 0, detachOutput(source, slot));
  source.connect(slot, node, 0);
  return node;
}

/** Put a new node in the place of `old`, with its id and looks, and its inputs of the same name. */
export function replace(old, type) {
  const { graph } = old;
  const node = LiteGraph.createNode(type);
  const isShared = ({ name }) => node.inputs.some((input) => input.name === name);
  const inputs = old.inputs.filter(isShared).map(({ name, label, link }) => ({ name, label, link }));
  const values = new Map(old.widgets?.map(({ name, value }) => [name, value]));
  const { id, pos, mode, flags, title, color, bgcolor, shape, properties } = old.serialize();

  for (const input of old.inputs.filter(isShared)) input.link = null;
  const outputLinks = detachOutput(old, 0);
  remove(old);

  node.configure({ id, pos, mode, flags, title, color, bgcolor, shape, properties: carriedOver(properties) });
  node.size = [Math.max(old.size[0], node.size[0]), node.size[1]];
  for (const widget of node.widgets ?? [])
    if (values.has(widget.name)) widget.value = values.get(widget.name);
  for (const { name, label, link } of inputs) {
    const slot = node.findInputSlot(name);
    Object.assign(node.inputs[slot], { link }, label && { label });
    if (link != null) graph.getLink(link).target_slot = slot;
  }
  graph.add(node); // Only now, since the page reads which widgets are wired as a node is added.
  attachOutput(node, 0, outputLinks);
  node.outputs[0].label = old.outputs[0].label;
  return node;
}

function carriedOver(properties) {
  const isOfOldType = ([name, value]) =>
    PACK_PROPERTIES.includes(name) || (name === SEARCH_NAME && OUR_NODES.includes(value));
  return Object.fromEntries(Object.entries(properties).filter((entry) => !isOfOldType(entry)));
}

/** Remove a node, and wire what fed its first input to all that its first output fed. */
export function dissolve(node) {
  const { graph } = node;
  const link = graph.getLink(node.inputs[0].link);
  if (!link) return remove(node);

  const source = graph.getNodeById(link.origin_id);
  const cutsBranch = node.mode === LiteGraph.NEVER && source?.mode !== LiteGraph.NEVER;
  if (source && !cutsBranch) {
    attachOutput(source, link.origin_slot, detachOutput(node, 0));
    return remove(node);
  }
  // A reroute can stay muted, and can join a subgraph's input to its output, which a bare link cannot.
  const reroute = LiteGraph.createNode("Reroute");
  Object.assign(reroute, { mode: cutsBranch ? node.mode : LiteGraph.ALWAYS, pos: [...node.pos] });
  graph.add(reroute);
  Object.assign(link, { target_id: reroute.id, target_slot: 0 });
  [reroute.inputs[0].link, node.inputs[0].link] = [link.id, null];
  attachOutput(reroute, 0, detachOutput(node, 0));
  remove(node);
}

/** Remove a node, and the inputs of its subgraph that fed nothing else. */
export function remove(node) {
  node.inputs.forEach((_, slot) => disconnect(node, slot));
  node.graph.remove(node);
}

function disconnect(node, slot) {
  const { graph } = node;
  const link = graph.getLink(node.inputs[slot].link);
  if (!link) return;
  const outer = link.originIsIoNode ? graph.inputs[link.origin_slot] : undefined;
  node.disconnectInput(slot);
  if (outer?.linkIds.length !== 0) return;

  const nodes = allGraphs().flatMap((each) => each.nodes);
  for (const host of nodes.filter((each) => each.subgraph === graph)) disconnect(host, link.origin_slot);
  graph.removeInput(outer);
}

function allGraphs() {
  return [app.rootGraph, ...app.rootGraph.subgraphs.values()];
}

function detachOutput(node, slot) {
  const links = node.outputs[slot].links ?? [];
  node.outputs[slot].links = [];
  return links;
}

function attachOutput(node, slot, links) {
  for (const link of links.map((id) => node.graph.getLink(id)).filter(Boolean)) {
    Object.assign(link, { origin_id: node.id, origin_slot: slot });
    (node.outputs[slot].links ??= []).push(link.id);
  }
}
