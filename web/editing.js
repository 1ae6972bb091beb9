/**
 * Insert, replace and remove nodes.
 *
 * Only the graph's own methods change links, since frontends differ in where they keep them. A new link is
 * made before the old one goes. So it takes over the reroutes, and a subgraph's node never sees a promoted
 * widget disconnected, at which it would forget the widget's value.
 */

import { allGraphs, inputLink } from "./flat_graph.js";
import { OUR_NODES } from "./node_types.js";

/** The property by which a file name's pattern, such as %VAELoader.vae_name%, finds a node. */
const SEARCH_NAME = "Node name for S&R";
/** The properties that name the pack which a node comes from. */
const PACK_PROPERTIES = ["cnr_id", "aux_id", "ver"];

/** Put a new node between one of `source`'s outputs and all that it feeds, and return it. */
export function insertAfter(source, slot, type) {
  const node = LiteGraph.createNode(type);
  node.mode = source.mode;
  node.pos = [...source.pos];
  source.graph.add(node);
  for (const link of linksFrom(source, slot)) connectOutput(node, 0, link);
  source.connect(slot, node, 0);
  return node;
}

/** Put a new node in the place of `old`, with its id and looks, and its inputs of the same name. */
export function replace(old, type) {
  const { id, pos, mode, flags, title, color, bgcolor, shape, properties } = old.serialize();
  const looks = { pos, mode, flags, title, color, bgcolor, shape, properties: carriedOver(properties) };
  // Two nodes cannot have one id at once, so a third holds the links in between.
  const node = handOver(handOver(old, type, {}), type, { id, ...looks });
  node.size = [Math.max(old.size[0], node.size[0]), node.size[1]];
  return node;
}

/** Give a node's values and links to a new one with these saved fields, remove it, and return the new one. */
function handOver(old, type, fields) {
  const node = LiteGraph.createNode(type);
  node.configure(fields);
  old.graph.add(node);
  for (const widget of node.widgets ?? [])
    widget.value = (old.widgets?.find(({ name }) => name === widget.name) ?? widget).value;
  node.inputs.forEach((input, slot) => {
    const oldSlot = old.findInputSlot(input.name);
    if (oldSlot < 0) return;
    if (old.inputs[oldSlot].label) input.label = old.inputs[oldSlot].label;
    const link = inputLink(old, oldSlot);
    if (link) connectInput(node, slot, link);
  });
  node.outputs[0].label = old.outputs[0].label;
  for (const link of linksFrom(old, 0)) connectOutput(node, 0, link);
  remove(old);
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
  const input = inputLink(node, 0);
  if (!input) return remove(node);

  let [source, slot] = [graph.getNodeById(input.origin_id), input.origin_slot];
  const cutsBranch = node.mode === LiteGraph.NEVER && source?.mode !== LiteGraph.NEVER;
  if (!source || cutsBranch) {
    // A reroute can stay muted, and can join a subgraph's input to its output, which a bare link cannot.
    [source, slot] = [LiteGraph.createNode("Reroute"), 0];
    Object.assign(source, { mode: cutsBranch ? node.mode : LiteGraph.ALWAYS, pos: [...node.pos] });
    graph.add(source);
    connectInput(source, 0, input);
  }
  for (const link of linksFrom(node, 0)) connectOutput(source, slot, link);
  remove(node);
}

/** Remove a node, and the inputs of its subgraph that fed nothing else. */
export function remove(node) {
  node.inputs.forEach((_, slot) => disconnect(node, slot));
  node.graph.remove(node);
}

function disconnect(node, slot) {
  const { graph } = node;
  const link = inputLink(node, slot);
  if (!link) return;
  const outer = link.originIsIoNode ? graph.inputs[link.origin_slot] : undefined;
  node.disconnectInput(slot);
  if (outer?.linkIds.length !== 0) return;

  const hosts = allGraphs().flatMap(({ nodes }) => nodes.filter((each) => each.subgraph === graph));
  // Not by the link's slot: the page may reorder a subgraph's inputs when one of them loses its widget.
  for (const host of hosts) disconnect(host, graph.inputs.indexOf(outer));
  graph.removeInput(outer);
}

function linksFrom(node, slot) {
  return [...node.graph.links.values()].filter((x) => x.origin_id === node.id && x.origin_slot === slot);
}

/** Feed the target of `link` from this output instead. */
function connectOutput(node, slot, link) {
  const { graph } = node;
  if (link.targetIsIoNode) graph.outputs[link.target_slot].connect(node.outputs[slot], node, link.parentId);
  else node.connect(slot, graph.getNodeById(link.target_id), link.target_slot, link.parentId);
}

/** Feed this input from the origin of `link` too. */
function connectInput(node, slot, link) {
  const { graph } = node;
  if (link.originIsIoNode) graph.inputs[link.origin_slot].connect(node.inputs[slot], node, link.parentId);
  else graph.getNodeById(link.origin_id).connect(link.origin_slot, node, slot, link.parentId);
}
